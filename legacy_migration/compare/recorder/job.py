"""Running the job in this process, with the recorder's hooks."""

from __future__ import annotations

import atexit
import os
import runpy
import sys
import traceback
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from typing import Any

from . import confinement, hooks
from .settings import OLD, Settings

# Their messages name code. Another's may quote the job's arguments or environment, so it stays in the log.
_QUOTED_ERRORS = {"ImportError", "ModuleNotFoundError", "AttributeError", "NameError", "MigrationError"}


def record(settings_path: str) -> None:
    settings = Settings.load(settings_path)
    if (launched := int(os.environ.get("PADDLE_TRAINERS_NUM", "1"))) != settings.ranks:
        sys.exit(f"compare asked for {settings.ranks} ranks, and the launcher started {launched}.")
    confinement.end_with_compare(settings)
    is_confined = confinement.forbid_writes(settings)  # before NumPy starts threads, which would be exempt

    from . import file_calls, native_files, randomness
    from .recording import FAILED, FINISHED, UNCONFINED, Recording

    recording = Recording(settings, int(os.environ["PADDLE_TRAINER_ID"]) if settings.ranks > 1 else 0)
    if not is_confined:
        recording.fact(UNCONFINED)
    file_calls.redirect(settings)
    native_files.redirect()
    randomness.seed_numpy_and_python(recording.rank)
    last_steps = ExitStack()
    hooks.after_import("paddle", partial(_watch_paddle, recording, last_steps))

    def end(status: object, **fields: str) -> None:
        if recording.is_active and status in (0, None):
            last_steps.close()
            recording.end(FINISHED)
        else:
            recording.end(
                FAILED, **(fields or {"error": f"exit status {status if isinstance(status, int) else 1}"})
            )

    def end_and_exit(exit_at_once: hooks.Function, status: int) -> None:
        end(status)
        exit_at_once(status)

    hooks.wrap(os, "_exit", end_and_exit)
    try:
        _run(settings)
    except SystemExit as request:
        atexit.register(end, request.code)
        raise
    except BaseException as error:
        end(1, **_describe(error))
        raise
    else:
        atexit.register(end, 0)  # by then the job's other threads have ended


def _run(settings: Settings) -> None:
    if settings.side == OLD:
        sys.modules["legacy_migration"] = None  # type: ignore[assignment]  # PYTHONPATH may lead to it
    if settings.stand_ins:
        sys.exit(import_module("legacy_migration.cli").main(["run", settings.script, *settings.arguments]))
    sys.argv = [settings.script, *settings.arguments]
    sys.path[0] = os.path.dirname(os.path.realpath(settings.script))
    runpy.run_path(settings.script, run_name="__main__")


def _watch_paddle(recording: Any, last_steps: ExitStack) -> None:
    """Not before the job imports it: Paddle reads its flags then, and scripts set them just before."""
    from . import dynamic, new_engine, old_cpu, old_engine, randomness, static
    from .weights import InitialWeights

    randomness.seed_paddle()
    randomness.turn_dropout_off(recording)
    weights = InitialWeights(recording)
    dynamic_steps = dynamic.DynamicSteps(recording, weights)
    last_steps.callback(dynamic_steps.flush)
    static_steps = static.StaticSteps(recording, weights)
    if recording.settings.side == OLD:
        old_cpu.let_the_engine_run(recording.settings)
        old_engine.OldEngineSteps(recording, weights, static_steps)
    else:
        new_engine.NewEngineSteps(recording, weights, dynamic_steps, static_steps)


def _describe(error: BaseException) -> dict[str, str]:
    from .recording import place_in_the_job

    text = type(error).__name__
    if text in _QUOTED_ERRORS:
        text += ": " + str(error).strip().split("\n")[-1].strip()[:400]
    return {
        "error": text,
        "place": place_in_the_job(reversed(list(traceback.walk_tb(error.__traceback__)))),
        "module": (error.name or "") if isinstance(error, ImportError) else "",
    }
