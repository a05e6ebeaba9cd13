"""Running code in new processes."""

import multiprocessing
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.plugin_device import COLLECTIVES

ROOT = Path(__file__).parent.parent
_reserved_ports = []


def environment(extra=None):
    """The environment of a new process, which is no rank even if this one is."""
    inherited = dict(os.environ)
    if "PADDLE_LOG_DIR" in inherited:
        inherited = {
            name: value
            for name, value in inherited.items()
            if not name.startswith(("PADDLE_", "FLAGS_selected_")) or name.startswith("PADDLE_UCX")
        }
    return {**inherited, "PYTHONPATH": str(ROOT), **(extra or {})}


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


def without_paddle(*arguments):
    """The arguments for `python` that run paddle-ucx as if Paddle were not installed."""
    script = "import sys; sys.modules['paddle'] = None; from paddle_ucx.cli import main; sys.exit(main())"
    return "-c", script, *arguments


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
    """A loopback port that the kernel gives nobody else while this process lives.

    The socket that holds it never listens, so a server that sets SO_REUSEADDR can bind it too.
    """
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    _reserved_ports.append(holder)
    return holder.getsockname()[1]


def rank_variables(ranks, logs, devices=None):
    """For each rank, the variables that paddle.distributed.launch sets on one host."""
    master, *endpoints = (f"127.0.0.1:{free_port()}" for _ in range(ranks + 1))
    return [
        {
            "GLOO_SOCKET_IFNAME": "lo",
            "PADDLE_MASTER": master,
            "PADDLE_NNODES": "1",
            "PADDLE_AUTO_CLUSTER": "0",
            "PADDLE_LOG_DIR": str(logs),
            "PADDLE_CURRENT_ENDPOINT": endpoints[rank],
            "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints),
            **dict.fromkeys(["PADDLE_GLOBAL_SIZE", "PADDLE_LOCAL_SIZE", "PADDLE_TRAINERS_NUM"], str(ranks)),
            **dict.fromkeys(
                ["PADDLE_GLOBAL_RANK", "PADDLE_LOCAL_RANK", "PADDLE_TRAINER_ID", "PADDLE_RANK_IN_NODE"],
                str(rank),
            ),
            **(
                {**COLLECTIVES, "FLAGS_selected_mlus": str(devices[rank])}
                if devices
                else {"PADDLE_DISTRI_BACKEND": "gloo"}
            ),
        }
        for rank in range(ranks)
    ]


@contextmanager
def running(command, log, env, **options):
    """A process that appends its output to the file `log`, and is killed if it outlives the block."""
    with open(log, "ab") as output:
        process = subprocess.Popen(
            list(map(str, command)),
            env=environment(env),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            **options,
        )
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def launch_command(logs, ranks=2, devices=None):
    """The words of paddle.distributed.launch on loopback, up to the script."""
    command = [sys.executable, "-m", "paddle.distributed.launch", "--log_dir", logs]
    command += ["--master", f"127.0.0.1:{free_port()}", "--host", "127.0.0.1"]
    return command + (["--devices", devices] if devices else ["--nproc_per_node", ranks])


def launch(script, *arguments, logs, ranks=2, devices=None, env=None, timeout=280, launcher=False):
    """Run a script or a program on ranks, on loopback. Rank N's output goes to logs/workerlog.N.

    `devices`, such as "0,1", starts a rank on each of these emulated MLUs. With `launcher`, the ranks
    are started by `python -m paddle.distributed.launch`, which costs one more import of Paddle.
    """
    logs, env = Path(logs).absolute(), env or {}
    logs.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        if launcher:
            command = launch_command(logs, ranks, devices)
            env = {"GLOO_SOCKET_IFNAME": "lo", **env}
            processes = [stack.enter_context(running([*command, script, *arguments], logs / "launcher", env))]
            stack.callback(processes[0].wait, 60)
            stack.callback(processes[0].terminate)  # so that it ends its ranks
        else:
            devices = devices and devices.split(",")
            command = [sys.executable, "-u", script] if str(script).endswith(".py") else [script]
            processes = [
                stack.enter_context(
                    running([*command, *arguments], logs / f"workerlog.{rank}", env | variables)
                )
                for rank, variables in enumerate(rank_variables(len(devices or ()) or ranks, logs, devices))
            ]
        statuses = _wait_for_success(processes, timeout)
    if any(status != 0 for status in statuses):
        paths = [*sorted(logs.glob("workerlog.*")), *logs.glob("launcher")]
        outputs = [f"--- {path.name}\n{path.read_text(errors='replace')[-3000:]}" for path in paths]
        raise AssertionError("\n".join([f"exit statuses {statuses} (None: still running)", *outputs]))


def _wait_for_success(processes, timeout):
    """The exit statuses once all processes have ended, one has failed, or the time is up."""
    deadline = time.monotonic() + timeout
    while True:
        statuses = [process.poll() for process in processes]
        if None not in statuses or any(statuses) or time.monotonic() > deadline:
            return statuses
        time.sleep(0.05)
