"""Run a training command with every trainer attached. Starting it again continues the run."""

import argparse
import os
import secrets
import shutil
import signal
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from paddle_ucx import storage
from paddle_ucx._util.run_options import FOLDER_VARIABLE, RunOptions
from paddle_ucx.cli.supervisor import Supervisor
from paddle_ucx.errors import ExplainedError
from paddle_ucx.state.exactness import Exactness

_STARTUP = Path(__file__).parent.parent / "integrations" / "startup"
_WITH_VALUE = ("--allow", "--remote", "--reseed")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] [--background] [--allow WORD] [--remote URL] [--reseed SEED] COMMAND..."
    parser.epilog = "The exit status is the command's, or 143 after SIGTERM."
    parser.add_argument("--background", action="store_true", help="write checkpoints while training goes on")
    parser.add_argument(
        "--allow",
        action="append",
        default=[],
        metavar="WORD",
        help="a difference from the saved job that is meant, by the word in its error; may be repeated",
    )
    parser.add_argument(
        "--remote",
        metavar="URL",
        help="keep a copy of each checkpoint there, and resume from it on an empty disk",
    )
    parser.add_argument(
        "--reseed", type=int, metavar="SEED", help="continue with new random numbers if the saved ones fail"
    )


def split(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Our options, and the command. Argparse would take some of the command's arguments, such as "--"."""
    count = 0
    while count < len(words) and words[count].startswith("-"):
        if words[count] == "--":
            return list(words[:count]), list(words[count + 1 :])
        count += 2 if words[count] in _WITH_VALUE else 1
    return list(words[:count]), list(words[count:])


def run(arguments: argparse.Namespace, command: list[str]) -> int:
    if not command:
        raise ExplainedError("run", "there is no command", "Name a script or a program, with its arguments")
    Exactness(arguments.allow, "attach")  # refuses an unknown word before the job has loaded its model
    remote = None if arguments.remote is None else str(storage.as_path(arguments.remote).absolute())
    options = RunOptions(
        secrets.token_hex(8), arguments.background, arguments.allow, arguments.reseed, remote
    )
    program = _program(command[0])
    with tempfile.TemporaryDirectory(prefix="paddle-ucx-run-", ignore_cleanup_errors=True) as folder:
        search_path = os.pathsep.join(filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")]))
        environment = {**os.environ, "PYTHONPATH": search_path, FOLDER_VARIABLE: folder}
        status = Supervisor(Path(folder)).run(program + command[1:], environment | options.as_environment())
    if status == -signal.SIGINT:  # only then does a calling shell end its loop too
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
    return status if status >= 0 else 128 - status


def _program(name: str) -> list[str]:
    """A script needs neither `./` nor the permission to execute it."""
    is_script = name.endswith((".py", ".sh")) and os.path.isfile(name)
    if not (path := name if is_script else shutil.which(name)):
        raise ExplainedError(
            name,
            "there is no such script or program",
            "Name a .py or .sh file, or a program as a shell finds it",
        )
    if name.endswith(".py"):
        return [sys.executable, path]
    if name.endswith(".sh"):
        with open(path, "rb") as script:
            if script.read(2) != b"#!" or not os.access(path, os.X_OK):
                return ["bash", path]
        return [os.path.abspath(path)]
    return [name]
