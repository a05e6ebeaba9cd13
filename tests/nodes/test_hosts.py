"""Two hosts under launch, as network namespaces, each with a disk of its own at the same path."""

import os
import re
import shutil
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.pipeline import soak
from tests.processes import running

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("ip"), reason="needs root and iproute2"),
]


def run(root, hosts, order, steps):
    """`order` has the hosts by their ranks. Returns the ranks' logs."""
    logs = root / f"logs-{len(list(root.glob('logs-*')))}"
    with ExitStack() as stack:
        launchers = []
        for rank, host in enumerate(order):
            (disk := root / f"disk-{host}").mkdir(exist_ok=True)
            (logs / str(rank)).mkdir(parents=True)
            # `ip netns exec` gives the command mounts of its own.
            command = [
                "ip",
                "netns",
                "exec",
                hosts[host],
                "sh",
                "-c",
                'mount --bind "$0" "$1" && shift && exec "$@"',
            ]
            command += [
                disk,
                root / "scratch",
                sys.executable,
                "-m",
                "paddle.distributed.launch",
                "--nnodes",
                2,
            ]
            command += ["--nproc_per_node", 2, "--rank", rank, "--host", soak.HOSTS[host]]
            command += ["--master", f"{soak.HOSTS[order[0]]}:8090", "--log_dir", logs / str(rank)]
            command += [Path(__file__).with_name("host_job.py"), root / "scratch/output", steps]
            launchers.append(
                stack.enter_context(running(command, logs / "launch", {"GLOO_SOCKET_IFNAME": "wire"}))
            )
            stack.callback(launchers[-1].wait, 60)
            stack.callback(launchers[-1].terminate)  # so that it ends its ranks
        statuses = [launcher.wait(200) for launcher in launchers]
    text = "".join(log.read_text() for log in sorted(logs.glob("*/workerlog.*")))
    assert statuses == [0, 0], text
    return text


def losses(log):
    return set(re.findall(r"rank \d step \d+ loss .*", log))


@pytest.mark.timeout(900)
def test_hosts_resume_with_their_ranks_swapped_and_after_a_disk_is_lost(tmp_path):
    (tmp_path / "scratch").mkdir()
    with soak.two_hosts() as hosts:
        expected = losses(run(tmp_path, hosts, [0, 1], 8))
        for host in 0, 1:
            shutil.rmtree(tmp_path / f"disk-{host}")
        logs = [run(tmp_path, hosts, [0, 1], 4), run(tmp_path, hosts, [1, 0], 6)]
        shutil.rmtree(tmp_path / "disk-1")
        logs.append(run(tmp_path, hosts, [1, 0], 8))
    assert [len(losses(log)) for log in logs] == [16, 8, 8]
    assert losses("".join(logs)) == expected
    for log, step in (logs[1], 4), (logs[2], 6):
        assert log.count(f"latest {tmp_path}/scratch/output/checkpoint-{step}") == 4
    assert not list((tmp_path / "scratch").iterdir())
