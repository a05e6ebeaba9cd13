"""The start-up hook of `paddle-ucx run`. It waits for PaddleNLP or PaddleFormers to be imported.

Every Python of the command runs it, also an older one without paddle-ucx. So until then it imports little,
and nothing from the package.
"""

from __future__ import annotations

import os
import sys
from importlib.machinery import SourceFileLoader

_HERE = os.path.dirname(os.path.abspath(__file__))
_LAUNCH = "paddle.distributed.launch.controllers.controller"

_importing = type(sys)("importing")
SourceFileLoader("importing", os.path.join(_HERE, "..", "..", "_util", "importing.py")).exec_module(
    _importing
)


def _watch_library(package: str) -> None:
    def install() -> None:
        try:
            from paddle_ucx.integrations import attach_all

            attach_all.install(package)
        except Exception as error:  # a process that does not train needs none of it
            cause = error
            _importing.after_import(f"{package}.trainer.trainer", lambda: _refuse_training(package, cause))

    _importing.after_import(package, install)


def _refuse_training(package: str, cause: Exception) -> None:
    def refuse(*arguments: object, **named: object) -> None:
        raise RuntimeError(
            f"paddle-ucx run: the trainer cannot be attached in {sys.executable}: {cause}. "
            "Install paddle-ucx there, or start this job without paddle-ucx run."
        ) from cause

    trainer_class = sys.modules[f"{package}.trainer.trainer"].Trainer
    # The other two stop a subclass that has a loop of its own.
    trainer_class.train = trainer_class.training_step = trainer_class._wrap_model = refuse


def _keep_launch_waiting() -> None:
    """Launch may get SIGTERM from the scheduler and from us, and a second one would cut its 30 s to 10 s."""
    import signal

    controller = sys.modules[_LAUNCH].ControllerBase
    handle = controller.signal_handler

    def signal_handler(self: object, number: int, frame: object) -> None:
        if number == signal.SIGTERM:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        handle(self, number, frame)

    controller.signal_handler = signal_handler


def _start(folder: str) -> None:
    _watch_library("paddlenlp")
    _watch_library("paddleformers")
    _importing.after_import(_LAUNCH, _keep_launch_waiting)
    try:
        with open(os.path.join(folder, f"hooked.{os.getpid()}"), "w"):
            pass
    except OSError:
        pass  # on another host, or after the command's end


if __name__ == "sitecustomize":
    if "PADDLE_UCX_RUN" in os.environ:
        _start(os.environ["PADDLE_UCX_RUN"])
    # The user's own takes this one's place. If there is none, `site` ignores the ImportError.
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    _this = sys.modules.pop(__name__)
    __import__(__name__)
