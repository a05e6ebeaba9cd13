"""Running a job under `paddle-ucx run`, and sending it SIGTERM at a known step."""

import os
import signal
import sys
import time
from pathlib import Path

from tests.processes import running


def pause(args, step):
    """In the job: after the step PAUSE_AT, say so and wait for SIGTERM, which its handler still gets."""
    if str(step) == os.environ.get("PAUSE_AT"):
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        signal.set_wakeup_fd(writer)
        os.symlink(str(os.getpid()), f"paused{args.process_index}")
        while os.read(reader, 1)[0] != signal.SIGTERM:
            pass


def run(folder, *words, env=None, pause_at=None, target="run", ranks=1):
    """Returns the log. `target` is who gets SIGTERM: "run", its "group", or "all" processes."""
    command, log = [sys.executable, "-m", "paddle_ucx", "run", *words], folder / "log"
    env = {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1", "PAUSE_AT": str(pause_at), **(env or {})}
    log.write_text("")
    with running(command, log, env, cwd=folder, start_new_session=True) as process:
        marks = [folder / f"paused{rank}" for rank in range(ranks)] if pause_at else []
        while not all(map(Path.is_symlink, marks)):
            assert process.poll() is None, log.read_text()
            time.sleep(0.05)
        paused = [int(os.readlink(mark)) for mark in marks]
        if paused:
            everyone = {pid for rank in paused for pid in _up_to(rank, process.pid)} - {process.pid}
            targets = {"run": [process.pid], "group": [-process.pid], "all": [*everyone, process.pid]}
            for pid in targets[target]:
                os.kill(pid, signal.SIGTERM)
        assert process.wait(200) == (143 if paused else 0), log.read_text()
    assert not any(os.path.exists(f"/proc/{pid}") for pid in paused)
    for mark in marks:
        mark.unlink()
    return log.read_text()


def _up_to(pid, ancestor):
    while pid != ancestor:
        yield pid
        pid = int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])
