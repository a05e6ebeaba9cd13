"""The `compare` command: the old run, the new run, and the report."""

import os
import shutil
import sys
import tempfile
from argparse import Namespace
from contextlib import ExitStack
from dataclasses import replace
from importlib import metadata
from pathlib import Path

from legacy_migration.compare import processes, report
from legacy_migration.compare.arrays import Tolerance
from legacy_migration.compare.processes import Command
from legacy_migration.compare.recorder.recording import ENGINE, FINISHED, OWN_PROGRAMS
from legacy_migration.compare.recorder.settings import NEW, OLD, Settings
from legacy_migration.compare.records import Run, read_record
from legacy_migration.compare.verdict import DIFFERENT, EQUAL, INCONCLUSIVE, judge
from legacy_migration.errors import MigrationError
from paddle_ucx._util.console import FAILED, FINE, FOUND, print_json, print_line

_STATUSES = {EQUAL: FINE, DIFFERENT: FOUND, INCONCLUSIVE: FAILED}
_PREFIX = "legacy-compare-"


def compare(arguments: Namespace) -> int:
    script, *job_arguments = _job(arguments)
    old_command, new_command = _commands(arguments)
    old_script = _old_script(arguments, script)
    writable = [str(_existing_folder(folder, "--writable")) for folder in arguments.writable]
    old_version = processes.old_paddle_version(old_command.python)
    folder = _new_folder(arguments.output)
    with ExitStack() as cleanup:
        settings = Settings(
            side=OLD,
            folder=str(folder),
            temporary="",
            script=old_script,
            arguments=job_arguments,
            ranks=len(arguments.devices or ()) or arguments.nproc_per_node or 1,
            spare_port=processes.free_port(),
            steps=arguments.steps,
            most_steps=None,
            stand_ins=False,
            keep_dropout=arguments.keep_dropout,
            keep_trained_weights=arguments.keep_trained_weights,
            writable=writable,
        )
        os.mkdir(settings.weights_folder)
        if not arguments.output:  # these can be as large as the model
            for large in (
                settings.weights_folder,
                settings.files_folder,
                replace(settings, side=NEW).files_folder,
            ):
                cleanup.callback(shutil.rmtree, large, ignore_errors=True)
        old, new = _run(old_command, settings, old_version, arguments.timeout), None
        _require_unfixed(old)
        if old.step_count:
            settings = replace(
                settings,
                side=NEW,
                script=script,
                # One more shows that it does not end where the old run did.
                most_steps=[
                    rank.step_count + bool(rank.end and rank.end.how == FINISHED) for rank in old.ranks
                ],
                # `run` ignores static mode, in which such a job builds its programs.
                stand_ins=not arguments.plain and bool(old.fact(ENGINE) or not old.fact(OWN_PROGRAMS)),
            )
            new = _run(new_command, settings, _new_paddle_version(), arguments.timeout)
    verdict = judge(old, new, settings, Tolerance(arguments.rtol, arguments.atol))
    runs = [old, new] if new else [old]
    if arguments.format == "json":
        print_json(report.as_json(verdict, runs))
    else:
        for line in report.as_text(verdict, runs):
            print_line(line)
    return _STATUSES[verdict.result]


def _run(command: Command, settings: Settings, version: str, timeout: int | None) -> Run:
    print_line(
        f"Running {settings.script} on Paddle {version}. Its output goes to {settings.path()}", sys.stderr
    )
    # Short, and not below --output, since the paths of sockets in it may have only 108 bytes.
    with tempfile.TemporaryDirectory(prefix="", ignore_cleanup_errors=True) as temporary:
        ending = processes.run(command, replace(settings, temporary=temporary), timeout)
    records = [
        read_record(Path(settings.record_path(rank)), processes.log_path(command, settings, rank))
        for rank in range(settings.ranks)
    ]
    return Run(settings.side, version, records, ending)


def _job(arguments: Namespace) -> list[str]:
    job: list[str] = arguments.job[arguments.job[:1] == ["--"] :]
    if not job or not os.path.isfile(job[0]):
        subject, cause = (job[0], "it is not a file") if job else ("compare", "no script is given")
        raise MigrationError(subject, cause, "Name the job's Python script after the options")
    return job


def _commands(arguments: Namespace) -> tuple[Command, Command]:
    if os.environ.get("PADDLE_TRAINERS_NUM", "1") != "1":
        raise MigrationError(
            "compare",
            "it was started as one rank of several",
            "Start it once, with --devices or --nproc-per-node",
        )
    options = ["--devices", ",".join(arguments.devices)] if arguments.devices else []
    options += ["--nproc_per_node", str(arguments.nproc_per_node)] if arguments.nproc_per_node else []
    new = Command(sys.executable, Path.cwd(), dict(os.environ), options)
    old = new._replace(python=processes.find_old_python(arguments.old_python))
    if not arguments.old_folder:
        return old, new
    folder = _existing_folder(arguments.old_folder, "--old-folder")
    environment = {**os.environ, "PWD": str(folder)}
    if search_path := os.environ.get("PYTHONPATH"):  # or the old run would import the fixed modules
        entries = (str(_in_old_folder(entry, folder) or entry) for entry in search_path.split(os.pathsep))
        environment["PYTHONPATH"] = os.pathsep.join(entries)
    return old._replace(folder=folder, environment=environment), new


def _old_script(arguments: Namespace, script: str) -> str:
    if arguments.old_script:
        path, remedy = Path(arguments.old_script).absolute(), "Name the script as it was before `fix`"
    elif arguments.old_folder:
        remedy = "Run `compare` in the folder of which --old-folder is the old copy, or add --old-script"
        if not (path_in_folder := _in_old_folder(script, arguments.old_folder.absolute())):
            raise MigrationError(script, "it is outside the current folder", remedy)
        path = path_in_folder
    else:
        return script
    if not path.is_file():
        raise MigrationError(path, "it is not a file", remedy)
    return str(path)


def _in_old_folder(path: str, old_folder: Path) -> Path | None:
    absolute = Path(os.path.abspath(path))
    return old_folder / absolute.relative_to(Path.cwd()) if absolute.is_relative_to(Path.cwd()) else None


def _existing_folder(path: Path, option: str) -> Path:
    if not path.is_dir():
        raise MigrationError(path, "it is not a folder", f"Give {option} one that exists")
    return path.resolve()


def _new_folder(output: Path | None) -> Path:
    if output is None:
        return Path(tempfile.mkdtemp(prefix=_PREFIX)).resolve()
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise MigrationError(output, "it is not an empty folder", "Give --output a new one")
    output.mkdir(0o700, parents=True, exist_ok=True)  # the logs may hold secrets
    return output.resolve()


def _require_unfixed(old: Run) -> None:
    for rank in old.ranks:
        if rank.end and rank.end.module.partition(".")[0] == "legacy_migration":
            raise MigrationError(
                rank.end.place or "the job",
                "it imports legacy_migration, as after `fix`, so it no longer runs on the old Paddle",
                "Name the job as it was before, with --old-script or --old-folder",
            )


def _new_paddle_version() -> str:
    """Without importing it. Each kind of device has a distribution of its own."""
    names = metadata.packages_distributions().get("paddle")
    return metadata.version(names[0]) if names else "3"
