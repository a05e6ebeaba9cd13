import os
import shutil
import socket
import struct
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import pytest

import paddle_ucx as ucx
from paddle_ucx.backend import network, ranks
from paddle_ucx.distributed.coordinator import current_coordinator
from paddle_ucx.pipeline.runtime import connections, group
from paddle_ucx.pipeline.runtime.connections import PORTS_VARIABLE, Caller, Listener, call
from paddle_ucx.pipeline.runtime.control_plane import Topic
from tests.distributed.simulation import Simulation
from tests.launching import Job, runs_on
from tests.pipeline import comparing, soak
from tests.pipeline.jobs import DATA, TWO
from tests.pipeline.waiting import PATIENCE_SECONDS
from tests.processes import free_port, running

SECRET = b"the secret of this job"
CHILD, WATCHDOG = Caller(1), Caller(1, for_watchdog=True)
NONCE_BYTES, ANSWER_BYTES, REFUSAL = 32, 72, bytes(32)
# A launch of its own, since the test leaves a second watchdog beside each rank.
MLUS = Job(3, comparing.start, {"dp_degree": 1}, mlu=True, name="3mlus")


@pytest.fixture(autouse=True)
def any_port(monkeypatch):
    monkeypatch.setattr(connections, "_ports", None)
    monkeypatch.delenv(PORTS_VARIABLE, raising=False)


@pytest.fixture
def stack():
    with ExitStack() as opened:
        yield opened


@pytest.fixture
def listener(stack):
    return stack.enter_context(closing(Listener(0, network.LOOPBACK, [CHILD, WATCHDOG], SECRET)))


def client_of(address, stack):
    return stack.enter_context(socket.create_connection(address, PATIENCE_SECONDS))


def receive(connection, size):
    with connection.makefile("rb") as stream:
        return stream.read(size)


def send_strays(address, stack, count):
    """Clients that are silent, stop halfway, speak another protocol, or leave at once."""
    for number in range(count):
        stray = client_of(address, stack)
        with suppress(ConnectionError):
            stray.sendall([b"", b"x", b"GET / HTTP/1.1\r\n\r\n", b"\xff" * 4096, b"", b""][number % 6])
        if number % 6 == 5:
            stray.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))  # a reset
        if number % 6 >= 4:
            stray.close()


def test_the_callers_get_past_a_crowd_of_stray_clients(stack):
    with closing(Listener(0, network.LOOPBACK, [CHILD, WATCHDOG], SECRET)) as listener:
        silent = client_of(listener.address, stack)
        send_strays(listener.address, stack, 300)
        ends = {caller: call(caller, 0, listener.address, SECRET) for caller in (CHILD, WATCHDOG)}
    assert listener.connections.keys() == ends.keys()
    for caller, end in ends.items():
        with end, listener.connections[caller] as accepted:
            end.sendall(bytes(caller))
            accepted.settimeout(PATIENCE_SECONDS)
            assert receive(accepted, 2) == bytes(caller)
    assert len(receive(silent, 1000)) == NONCE_BYTES  # and then the end of the stream
    with pytest.raises(ConnectionRefusedError):
        client_of(listener.address, stack)


def test_the_oldest_stray_client_makes_room(listener, stack, monkeypatch):
    monkeypatch.setattr(connections, "MAX_HANDSHAKES", 2)
    oldest, *_ = [client_of(listener.address, stack) for _ in range(3)]
    assert len(receive(oldest, 1000)) == NONCE_BYTES


def test_a_caller_that_was_pushed_out_tries_again(listener, monkeypatch):
    def push_out_once(client):
        monkeypatch.undo()
        raise ConnectionResetError

    monkeypatch.setattr(listener, "_read", push_out_once)
    with call(CHILD, 0, listener.address, SECRET) as connection:
        assert connection.getpeername() == listener.address
    assert "_read" not in vars(listener)


@pytest.mark.parametrize(
    ("caller", "rank", "secret"),
    [(CHILD, 0, b"another job's"), (Caller(2), 0, SECRET), (CHILD, 3, SECRET)],
    ids=["another job", "no child", "meant for another rank"],
)
def test_an_unexpected_caller_is_refused(listener, caller, rank, secret):
    with pytest.raises(ucx.PipelineError, match="not that rank of this job"):
        call(caller, rank, listener.address, secret)
    assert not listener.connections


def test_an_impostor_is_found_out_and_cannot_replay_what_it_got(listener, stack):
    impostor = stack.enter_context(network.listen())
    impostor.settimeout(PATIENCE_SECONDS)
    earlier_nonce = receive(client_of(listener.address, stack), NONCE_BYTES)
    with ThreadPoolExecutor(1) as thread:
        calling = thread.submit(call, CHILD, 0, impostor.getsockname(), SECRET)
        with impostor.accept()[0] as connection:
            connection.sendall(earlier_nonce)
            answer = receive(connection, ANSWER_BYTES)
            connection.sendall(answer[-32:])  # the caller's own proof
    assert "not that rank of this job" in str(calling.exception())
    assert SECRET not in answer
    replay = client_of(listener.address, stack)
    replay.sendall(answer)
    assert receive(replay, 1000)[NONCE_BYTES:] == REFUSAL
    assert not listener.connections


def test_a_call_that_gets_no_answer_ends_and_names_the_address(monkeypatch):
    monkeypatch.setattr(connections, "CONNECT_SECONDS", 0.05)
    with network.listen() as silent:
        host, port = silent.getsockname()
        with pytest.raises(ucx.PipelineError, match=rf"rank 0 at {host}:{port} \(timed out\).*firewall"):
            call(CHILD, 0, (host, port), SECRET)


@pytest.mark.parametrize("ports", [(20000, 20100), [20000, 20100], range(20000, 20101)])
def test_the_keyword_includes_its_last_port_and_outranks_the_variable(ports, monkeypatch):
    assert connections.allowed_ports() is None
    monkeypatch.setenv(PORTS_VARIABLE, "3000-3001")
    assert connections.allowed_ports() == range(3000, 3002)
    connections.use_ports(ports)
    connections.use_ports(None)
    assert connections.allowed_ports() == range(20000, 20101)


@pytest.mark.parametrize(
    "ports", [20000, "20000-20100", (2, 1), (0, 9), (1, 65536), (1.0, 2), (1, 2, 3), range(0), range(1, 5, 2)]
)
def test_a_bad_keyword_is_refused(ports):
    with pytest.raises(ucx.PipelineError, match=r"ports: it is .* as in \(20000, 20100\)"):
        ucx.pipeline.prepare(ports=ports)


@pytest.mark.parametrize("text", ["20000", "20000:20100", "2-1", "0-9", "1-65536", "1-2,5-6", "any"])
def test_a_bad_variable_is_refused(text, monkeypatch):
    monkeypatch.setenv(PORTS_VARIABLE, text)
    with pytest.raises(ucx.PipelineError, match=f"{PORTS_VARIABLE}: it is '{text}'.* as in 20000-20100"):
        connections.use_ports(None)


def test_a_restarted_job_gets_the_port_that_is_in_time_wait():
    port = free_port()
    connections.use_ports((port, port))
    for _ in range(2):
        with closing(Listener(0, network.LOOPBACK, [CHILD], SECRET)) as listener:
            end = call(CHILD, 0, listener.address, SECRET)
        listener.connections[CHILD].close()  # the end that closes first has to wait
        with end:
            assert (end.recv(1), end.getpeername()[1]) == (b"", port)


@runs_on(TWO, slow=[DATA, MLUS])
def test_a_job_listens_on_loopback_and_in_its_range_among_stray_clients(stack, monkeypatch):
    def crowded_listener(*arguments):
        listener = Listener(*arguments)
        send_strays(listener.address, stack, 60)
        addresses.append(listener.address)
        return listener

    addresses = []
    monkeypatch.setattr(group, "Listener", crowded_listener)
    monkeypatch.setenv("PADDLE_MASTER", f"localhost:{network.master()[1]}")
    monkeypatch.setenv(PORTS_VARIABLE, "20000-20100")
    pipeline = group.PipelineGroup()
    assert pipeline.broadcast(Topic("first"), ranks.rank()) == pipeline.ranks[0]
    assert pipeline.pipelines == current_coordinator().reduce(
        "test", lambda: pipeline.ranks, lambda by_rank: list(map(list, sorted(set(map(tuple, by_rank)))))
    )
    assert len(addresses) == (ranks.rank() != pipeline.ranks[-1])
    for host, port in addresses:
        assert host == "127.0.0.1"
        assert 20000 <= port <= 20100


def test_a_rank_hears_only_of_its_neighbors():
    pipelines = [list(range(first, 60, 15)) for first in range(15)]
    with Simulation(60) as job:
        heard = job.run(lambda rank: group._share_with_neighbors(pipelines, lambda: -rank))
    assert heard[1] == {rank: -rank for rank in (0, 1, 3, 4, 16)}
    assert heard[59] == {44: -44, 59: -59}


@runs_on(TWO)
def test_all_ranks_raise_if_one_finds_no_free_port(stack):
    taken = stack.enter_context(network.listen()).getsockname()[1]
    port = current_coordinator().run_on_rank0("test", lambda: taken)
    connections.use_ports((port, port))
    with pytest.raises(ucx.PipelineError, match=f"rank 0: .* ports {port}-{port} .*already in use"):
        group.PipelineGroup()


@runs_on(TWO)
def test_all_ranks_raise_if_one_cannot_connect(monkeypatch):
    monkeypatch.setattr(group, "call", lambda *arguments: call(*arguments[:-1], b"another job's"))
    with pytest.raises(ucx.PipelineError, match="rank 1: it cannot connect with rank 0 at 127"):
        group.PipelineGroup()


@runs_on(TWO)
def test_all_ranks_raise_if_one_has_bad_ports(monkeypatch):
    with pytest.raises(ucx.PipelineError, match=r"ports: it is \(2, 1\)"):
        ucx.pipeline.distributed_model(comparing.dense_model(), ports=(2, 1) if ranks.rank() else None)
    monkeypatch.setenv(PORTS_VARIABLE, "any" if ranks.rank() else "")
    with pytest.raises(ucx.PipelineError, match=f"{PORTS_VARIABLE}: it is 'any'"):
        comparing.start()


@pytest.mark.slow
@pytest.mark.skipif(
    os.geteuid() != 0 or not (shutil.which("ip") and shutil.which("nft")),
    reason="needs root, iproute2 and nftables",
)
def test_two_hosts_behind_firewalls_whose_master_takes_its_name_for_the_loopback(tmp_path, stack):
    launchers = []
    for number, name in enumerate(stack.enter_context(soak.two_hosts())):
        hosts = tmp_path / f"hosts.{number}"
        hosts.write_text(f"127.0.0.1 localhost\n{soak.HOSTS[0] if number else '127.0.1.1'} master.test\n")
        # `ip netns exec` gives the command mounts of its own.
        command = [
            "ip",
            "netns",
            "exec",
            name,
            "sh",
            "-c",
            'mount --bind "$0" /etc/hosts && exec "$@"',
            hosts,
        ]
        command += [sys.executable, "-m", "paddle.distributed.launch", "--nnodes", 2, "--nproc_per_node", 2]
        command += ["--rank", number, "--host", soak.HOSTS[1] if number else "master.test"]
        command += ["--master", "master.test:8090", "--log_dir", tmp_path / f"logs.{number}"]
        command += [Path(__file__).with_name("firewalled_rank.py")]
        launcher = stack.enter_context(running(command, tmp_path / "log", {"GLOO_SOCKET_IFNAME": "wire"}))
        stack.callback(launcher.wait, 60)
        stack.callback(launcher.terminate)  # so that it ends its ranks
        launchers.append(launcher)
    for launcher in launchers:
        status = launcher.wait(PATIENCE_SECONDS)
        assert status == 0, "\n".join(log.read_text()[-2000:] for log in tmp_path.glob("logs.*/workerlog.*"))
