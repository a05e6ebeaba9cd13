"""Load, train on two ranks, preempt, resume exactly, then check and fix an old job."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

warnings.filterwarnings("ignore", "No ccache found")

import paddle  # noqa: E402
import train  # noqa: E402

import paddle_ucx as ucx  # noqa: E402

HERE = Path(__file__).resolve().parent
PREEMPT_AFTER, TIMEOUT = 5, 240


def require(condition: object, failure: str) -> None:
    if not condition:
        raise SystemExit(f"The demo failed: {failure}")


def load(pretrained: Path) -> None:
    def build() -> paddle.nn.Layer:
        return paddle.nn.Sequential(*(layer.build_layer() for layer in train.descriptions()))

    paddle.seed(0)
    ucx.save(pretrained, build())
    report = ucx.load_into(build(), pretrained)
    size = f"{len(report.loaded_keys)} tensors, {report.bytes_read / 1e6:.1f} MB"
    print(f"1. Load    {size}, in {1000 * report.seconds:.0f} ms")


@contextmanager
def launched(output: Path, pretrained: Path, logs: Path) -> Iterator[subprocess.Popen]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        master = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, "-m", "paddle.distributed.launch", "--nproc_per_node", "2", "--log_dir", logs]
    command += ["--master", master, "--host", "127.0.0.1", HERE / "train.py", output, pretrained]
    quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    with subprocess.Popen(command, cwd=output.parent, env=environment, **quiet) as launcher:
        try:
            yield launcher
            launcher.wait(TIMEOUT)
        finally:
            launcher.terminate()  # it ends its ranks


def log_of(logs: Path, rank: int = 0) -> str:
    log = logs / f"workerlog.{rank}"
    return log.read_text(errors="replace") if log.exists() else ""


def losses_in(logs: Path) -> dict[int, float]:
    return {int(step): float(loss) for step, loss in re.findall(r"step (\d+) loss (\S+)\n", log_of(logs))}


def run_through(output: Path, pretrained: Path, logs: Path) -> dict[int, float]:
    with launched(output, pretrained, logs):
        pass
    require((output / f"checkpoint-{train.STEPS}").exists(), log_of(logs)[-2000:] + log_of(logs, 1)[-2000:])
    return losses_in(logs)


def preempt(output: Path, pretrained: Path, logs: Path) -> dict[int, float]:
    with launched(output, pretrained, logs) as launcher:
        deadline = time.monotonic() + TIMEOUT
        while PREEMPT_AFTER not in losses_in(logs):
            require(launcher.poll() is None and time.monotonic() < deadline, log_of(logs)[-2000:])
            time.sleep(0.01)
        launcher.send_signal(signal.SIGTERM)
    losses = losses_in(logs)
    print(f"3. Preempt a second run with SIGTERM: both ranks save step {max(losses)}, and exit")
    return losses


def state(output: Path) -> dict[tuple[str, str], bytes]:
    parts = {part: ucx.load(ucx.latest(output), part) for part in ("model", "optimizer")}
    return {(part, key): value.numpy().tobytes() for part in parts for key, value in parts[part].items()}


def migrate(folder: Path) -> None:
    def python(*arguments: str, status: int = 0) -> str:
        command = [sys.executable, *arguments]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=TIMEOUT)
        require(done.returncode == status, done.stdout + done.stderr)
        return done.stdout

    folder.mkdir()
    shutil.copy(HERE / "old_job.py", folder)
    findings = json.loads(python("-m", "legacy_migration", "check", "--format", "json", status=1))["findings"]
    print(f"5. Check   a job for Paddle 2.6: {', '.join(finding['rule'] for finding in findings)}")
    python("-m", "legacy_migration", "fix")
    result = python("old_job.py").splitlines()[-1]
    print(f"6. Fix     no finding is left, and it trains on Paddle {paddle.__version__}: {result}")


def main(folder: Path) -> None:
    pretrained, baseline, interrupted = (folder / name for name in ("pretrained", "baseline", "interrupted"))
    load(pretrained)
    expected = run_through(baseline, pretrained, folder / "logs-1")
    progress = f"loss {expected[1]:.3f} -> {expected[train.STEPS]:.3f}"
    print(f"2. Train   {train.STEPS} steps of DualPipeV on two ranks, with dropout: {progress}")
    before = preempt(interrupted, pretrained, folder / "logs-2")
    latest = ucx.latest(interrupted)
    losses = run_through(interrupted, pretrained, folder / "logs-3")
    require(
        [*before.items(), *losses.items()] == list(expected.items()), "a step was lost, or its loss differs"
    )
    require(state(interrupted) == state(baseline), "the weights or the optimizer's state differ")
    print(f"4. Resume  from {latest.name}: no step is lost, and the losses and the weights are bit-equal")
    migrate(folder / "old")


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
