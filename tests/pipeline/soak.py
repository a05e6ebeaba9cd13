"""Starts the pipeline again and again, and across two network namespaces, which needs root and iproute2."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.distributed.lost_host import start_rank
from tests.processes import environment, launch

JOB = Path(__file__).with_name("soak_rank.py")
HOSTS = "192.0.2.1", "192.0.2.2"


def starts(count):
    for _ in range(count):
        with tempfile.TemporaryDirectory() as folder:
            launch(JOB, folder, logs=Path(folder, "logs"), ranks=4, launcher=True)
            assert len(list(Path(folder).glob("transformer.*"))) == 4
    print(f"{count} of {count} four-rank launches trained like one process")


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, timeout=30)


@contextmanager
def two_hosts():
    names = [f"ucx-{os.getpid()}-{number}" for number in (0, 1)]
    with ExitStack() as made:
        for name in names:
            ip("netns", "add", name)
            made.callback(ip, "netns", "delete", name)
        ip("link", "add", "wire", "netns", names[0], "type", "veth", "peer", "wire", "netns", names[1])
        for name, address in zip(names, HOSTS, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "wire")
            for device in "lo", "wire":
                ip("-n", name, "link", "set", device, "up")
        yield names


def across_hosts():
    with two_hosts() as names, tempfile.TemporaryDirectory() as scratch, ExitStack() as running:
        folder = Path(scratch)
        for number, (name, address) in enumerate(zip(names, HOSTS, strict=True)):
            command = ["ip", "netns", "exec", name, sys.executable, "-m", "paddle.distributed.launch"]
            command += ["--nnodes", "2", "--nproc_per_node", "2", "--rank", str(number), "--host", address]
            command += ["--master", f"{HOSTS[0]}:8090", "--log_dir", folder / f"logs-{number}"]
            command += [JOB, folder, "lose_host"]
            settings = environment({"GLOO_SOCKET_IFNAME": "wire"})
            launcher = subprocess.Popen(
                command, env=settings, stdout=subprocess.DEVNULL, stderr=subprocess.STDOUT
            )
            running.enter_context(launcher)
            running.callback(launcher.terminate)
        wait_for(folder, "training.*")
        print("4 ranks on two hosts trained like one process")
        ip("-n", names[1], "link", "set", "wire", "down")
        print(f"all 4 reported the cut wire after {wait_for(folder, 'lost_host.*'):.1f} s")


def save_across_hosts():
    """Ranks 0 and 1 are on one host, and rank 2 on another, which falls silent while it writes."""
    with two_hosts() as names, tempfile.TemporaryDirectory() as scratch, ExitStack() as running:
        hosts = [0, 0, 1]
        ends = [f"{HOSTS[host]}:{8091 + rank}" for rank, host in enumerate(hosts)]
        ranks = [
            start_rank(
                running,
                rank,
                ends,
                f"{HOSTS[0]}:8090",
                scratch,
                "lost host",
                "wire",
                ["ip", "netns", "exec", names[host]],
            )
            for rank, host in enumerate(hosts)
        ]
        while "writing" not in (line := ranks[2].stdout.readline()):
            assert line
        ip("-n", names[1], "link", "set", "wire", "down")
        for rank, process in enumerate(ranks):
            print(f"in a save, rank {rank} reported {process.communicate(timeout=60)[0].splitlines()[-1]}")


def wait_for(folder, pattern):
    started = time.monotonic()
    while len(list(folder.glob(pattern))) < 4:
        if time.monotonic() - started > 120:
            sys.exit(
                "\n".join(log.read_text()[-2000:] for log in folder.glob("logs-*/*")) + f"\nno {pattern}"
            )
        time.sleep(0.1)
    return time.monotonic() - started


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--launches", type=int, default=20)
    starts(parser.parse_args().launches)
    across_hosts()
    save_across_hosts()
