"""Running code in new processes."""

import multiprocessing
import os
import socket
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parent.parent


def environment(extra=None):
    return {**os.environ, "PYTHONPATH": str(ROOT), **(extra or {})}


def python(*arguments, env=None, status=0, timeout=240):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=environment(env),
        capture_output=True,
        text=True,
        timeout=timeout,
        stdin=subprocess.DEVNULL,
    )
    assert done.returncode == status, f"exit status {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def memory_mb(field):
    """VmRSS is this process's resident memory, and VmHWM its peak."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6


def reset_peak_memory():
    Path("/proc/self/clear_refs").write_text("5")
    return memory_mb("VmRSS")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launch(script, *arguments, logs, ranks=2, devices=None, env=None, timeout=280):
    """Run a script under paddle.distributed.launch on loopback. Rank N's output goes to logs/workerlog.N."""
    command = [sys.executable, "-m", "paddle.distributed.launch", "--log_dir", logs]
    command += ["--master", f"127.0.0.1:{free_port()}", "--host", "127.0.0.1"]
    command += ["--devices", devices] if devices else ["--nproc_per_node", ranks]
    with subprocess.Popen(
        list(map(str, [*command, script, *arguments])),
        env=environment({"GLOO_SOCKET_IFNAME": "lo", **(env or {})}),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as launcher:
        try:
            output, _ = launcher.communicate(timeout=timeout)
        finally:
            launcher.terminate()  # it ends its ranks
    rank_logs = [path.read_text(errors="replace") for path in sorted(Path(logs).glob("workerlog.*"))]
    assert launcher.returncode == 0, "\n".join(text[-3000:] for text in [*rank_logs, output])
