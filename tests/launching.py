"""A pytest plugin that runs tests in other processes: on several ranks, or on the emulated MLU.

Each rank is a pytest process of its own, which collects the same files and runs the tests that it is sent.
Tests with equal jobs share one launch, since starting ranks takes longer than most tests.
"""

import faulthandler
import json
import os
import re
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import NamedTuple

import pytest

from tests import plugin_device, processes

CHANNEL_VARIABLE = "TEST_RANK_CHANNEL"
START_SECONDS = 280
# After a rank has failed, the others may wait for it forever.
GRACE_SECONDS = 3


@dataclass(frozen=True)
class Job:
    """The processes that a test runs in. Each calls `setup(**arguments)` once, before its first test."""

    ranks: int = 1
    setup: Callable[..., object] | None = None
    arguments: Mapping[str, object] = field(default_factory=dict)
    mlu: bool = False
    env: Mapping[str, str] = field(default_factory=dict)
    name: str = field(default="", compare=False)

    def __str__(self):
        parts = [f"{self.ranks}ranks"] * (self.ranks > 1) + ["mlu" if self.mlu else "cpu"]
        return self.name or "-".join(parts + [f"{key}_{value}" for key, value in self.arguments.items()])


CPU = Job()  # pytest's own process
MLU = Job(mlu=True)


def runs_on(*jobs, slow=()):
    """Mark a test, a class or a module to run once in each job. The runs in `slow` are marked slow."""
    return pytest.mark.runs_on(*jobs, *(pytest.param(job, marks=pytest.mark.slow) for job in slow))


def _job_of(item):
    return item.callspec.params.get("current_job", CPU) if hasattr(item, "callspec") else CPU


def _ends_job(item):
    return item.get_closest_marker("ends_job") is not None


@pytest.fixture(autouse=True)
def current_job(request):
    return getattr(request, "param", CPU)


def pytest_generate_tests(metafunc):
    if mark := metafunc.definition.get_closest_marker("runs_on"):
        metafunc.parametrize("current_job", mark.args, indirect=True, ids=str)


def pytest_configure(config):
    config.addinivalue_line("markers", "runs_on(*jobs): see tests.launching.runs_on")
    config.addinivalue_line("markers", "ends_job: leaves its job unusable; a rank may exit with status 0")
    channel = os.environ.pop(CHANNEL_VARIABLE, None)
    config.pluginmanager.register(Worker(int(channel)) if channel else Controller())


@pytest.hookimpl(tryfirst=True)
def pytest_timeout_set_timer(item, settings):
    """The controller keeps the time, since no signal handler runs in a rank that waits in a collective."""
    if _job_of(item) != CPU:
        item.stash[_TIMEOUT] = settings.timeout
        return True


_TIMEOUT = pytest.StashKey[float]()


class Request(NamedTuple):
    """The controller's order to run one test."""

    test: str
    next_test: str | None
    tmp_path: str


class Result(NamedTuple):
    """The outcome of a test, on one rank or on all."""

    outcome: str
    text: str = ""


def _send(channel, message):
    channel.send_bytes(json.dumps(message).encode())


class Worker:
    """The plugin in a rank."""

    def __init__(self, descriptor):
        os.set_inheritable(descriptor, False)
        self.channel = Connection(descriptor)
        faulthandler.register(signal.SIGUSR1, sys.__stderr__)

    @pytest.fixture
    def tmp_path(self):
        return Path(self.request.tmp_path)

    @pytest.fixture(scope="session")
    def job_path(self, tmp_path_factory):
        """A folder that all ranks and all tests of this launch share."""
        return tmp_path_factory.getbasetemp().parent

    def pytest_runtest_logreport(self, report):
        if report.failed and self.result.outcome != "failed":
            self.result = Result("failed", report.longreprtext)
        elif report.skipped:
            self.result = Result("skipped", getattr(report, "wasxfail", None) or report.longreprtext)

    def pytest_runtestloop(self, session):
        items = {item.nodeid: item for item in session.items}
        job = _job_of(items[json.loads(self.channel.recv_bytes())])
        if job.setup:
            job.setup(**job.arguments)
        self.result = Result("passed")
        _send(self.channel, self.result)
        while True:
            self.request, self.result = Request(*json.loads(self.channel.recv_bytes())), Result("passed")
            item, next_item = items[self.request.test], items.get(self.request.next_test)
            item.ihook.pytest_runtest_protocol(item=item, nextitem=next_item)
            _send(self.channel, self.result)
            if next_item is None:
                session.testsfailed = 0  # the exit status is only to tell of a crash
                return True


class Launch:
    """The running ranks of a job."""

    def __init__(self, job, files, folder):
        self.stack, self.channels, self.processes = ExitStack(), [], []
        self.logs = [folder / f"workerlog.{rank}" for rank in range(job.ranks)]
        self.log_offsets = [0] * job.ranks
        self.survives_failure = False
        env = (plugin_device.with_devices(max(2, job.ranks)) if job.mlu else {}) | dict(job.env)
        devices = range(job.ranks) if job.mlu else None
        ranks = processes.rank_variables(job.ranks, folder, devices) if job.ranks > 1 else [{}]
        command = [sys.executable, "-u", "-m", "pytest", "-qqs", "--tb=short", "--no-summary", *files]
        command += ["-p", "no:cacheprovider"]
        for rank, variables in enumerate(ranks):
            channel, far_end = Pipe()
            with far_end:
                process = processes.running(
                    [*command, f"--basetemp={folder}/rank{rank}"],
                    self.logs[rank],
                    variables | env | {CHANNEL_VARIABLE: str(far_end.fileno()), "PYTEST_ADDOPTS": ""},
                    pass_fds=[far_end.fileno()],
                )
                self.processes.append(self.stack.enter_context(process))
            self.channels.append(self.stack.enter_context(channel))

    def ask(self, message, timeout, may_exit=False):
        """Send all ranks a message, and wait for their results."""
        for channel in self.channels:
            with suppress(ConnectionError):  # its exit is reported below
                _send(channel, message)
        return self._gather(timeout, may_exit)

    def wait_for_exit(self, timeout):
        return self._gather(timeout, may_exit=True)

    def _gather(self, timeout, may_exit):
        results, pending = {}, dict(enumerate(self.channels))
        deadline = time.monotonic() + timeout
        while pending and time.monotonic() < deadline:
            wait(pending.values(), 0.2)
            for rank in list(pending):
                if result := self._poll(rank, may_exit):
                    results[rank] = result
                    del pending[rank]
                    if result.outcome == "failed":
                        deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
        # After a failure ranks are out of step, but a single process that answered can run more tests.
        self.survives_failure = len(self.processes) == 1 and not pending and self.processes[0].poll() is None
        failures = [
            f"rank {rank}: {text}" for rank, (outcome, text) in results.items() if outcome == "failed"
        ]
        if pending:
            for rank in pending:
                self.processes[rank].send_signal(signal.SIGUSR1)
            time.sleep(1)
            cause = "still running" if failures else f"timeout after {timeout:g} s"
            failures += [f"rank {rank}: {cause}\n{self._new_output(rank)}" for rank in pending]
        if failures:
            return Result("failed", "\n\n".join(failures))
        return max(results.values(), key=lambda result: result.outcome == "skipped")

    def _poll(self, rank, may_exit):
        status = self.processes[rank].poll()
        if self.channels[rank].poll():
            with suppress(EOFError, ConnectionError):
                return Result(*json.loads(self.channels[rank].recv_bytes()))
            time.sleep(0.02)  # it is exiting
        if status is None:
            return None
        if status == 0 and may_exit:
            return Result("passed")
        return Result("failed", f"exit status {status}\n{self._new_output(rank)}")

    def _new_output(self, rank):
        output = self.logs[rank].read_bytes()[self.log_offsets[rank] :]
        self.log_offsets[rank] += len(output)
        return output[-12000:].decode(errors="replace")

    def take_output(self):
        return [(f"Output of rank {rank}", self._new_output(rank)) for rank in range(len(self.logs))]


class Controller:
    """The plugin in the pytest process that the user started."""

    def __init__(self):
        self.launch = None
        self.failed_starts = []

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        jobs = [CPU]
        for item in items:
            if _job_of(item) not in jobs:
                jobs.append(_job_of(item))
        items.sort(key=lambda item: (jobs.index(_job_of(item)), _ends_job(item)))

    def pytest_runtest_protocol(self, item, nextitem):
        job = _job_of(item)
        if job == CPU:
            return None
        if nextitem and (_job_of(nextitem) != job or _ends_job(item)):
            nextitem = None
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        start = time.monotonic()
        result = self._start(item, job)
        self._report(item, "setup", result, start)
        if result.outcome == "passed":
            start = time.monotonic()
            result = self._run(item, nextitem)
            self._report(item, "call", result, start)
            if nextitem is None or (result.outcome == "failed" and not self.launch.survives_failure):
                self._stop()
        self._report(item, "teardown", Result("passed"), time.monotonic())
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    def pytest_sessionfinish(self):
        self._stop()

    def _start(self, item, job):
        for failed_job, result in self.failed_starts:
            if failed_job == job:
                return result
        if self.launch:
            return Result("passed")
        files = dict.fromkeys(other.path for other in item.session.items if _job_of(other) == job)
        self.launch = Launch(job, files, _new_folder(item, "job"))
        result = self.launch.ask(item.nodeid, START_SECONDS)
        if result.outcome == "failed":
            self.failed_starts.append((job, result))
            self._stop()
        return result

    def _run(self, item, nextitem):
        timeout = item.stash.get(_TIMEOUT, float("inf"))
        request = Request(item.nodeid, nextitem and nextitem.nodeid, str(_new_folder(item, item.name)))
        result = self.launch.ask(request, timeout, may_exit=_ends_job(item))
        if nextitem is None and result.outcome != "failed":
            exit_result = self.launch.wait_for_exit(timeout)
            if exit_result.outcome == "failed":
                return Result("failed", f"The test passed, but the job failed at exit.\n{exit_result.text}")
        return result

    def _stop(self):
        if self.launch:
            self.launch.stack.close()
        self.launch = None

    def _report(self, item, phase, result, start):
        text = (
            (str(item.path), item.location[1] + 1, result.text)
            if result.outcome == "skipped"
            else result.text
        )
        report = pytest.TestReport(
            item.nodeid,
            item.location,
            dict.fromkeys(item.keywords, 1),
            result.outcome,
            text or None,
            phase,
            sections=self.launch.take_output() if self.launch else [],
            duration=time.monotonic() - start,
        )
        item.ihook.pytest_runtest_logreport(report=report)


def _new_folder(item, name):
    base = item.config._tmp_path_factory.getbasetemp()
    return Path(tempfile.mkdtemp(prefix=re.sub(r"\W", "_", name)[:30], dir=base))
