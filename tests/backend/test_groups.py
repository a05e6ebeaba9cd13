import socket
from contextlib import ExitStack

import paddle

from paddle_ucx.backend import groups, network, ranks, store
from tests.launching import runs_on
from tests.pipeline.jobs import FOUR, TWO
from tests.pipeline.waiting import PATIENCE_SECONDS


@runs_on(TWO, slow=[FOUR])
def test_gloo_groups_meet_without_a_server_of_their_own(monkeypatch):
    def client_only(host, port, is_server, *more, make=store.core.TCPStore):
        assert (host, is_server) == ("127.0.0.1", False)
        return make(host, port, is_server, *more)

    monkeypatch.setattr(store.core, "TCPStore", client_only)
    for first in 3 * list(range(0, ranks.world_size(), 2)):
        pair = groups.new_pair(first, first + 1)
        if ranks.rank() in pair.ranks:
            total = paddle.to_tensor([ranks.rank()])
            paddle.distributed.all_reduce(total, group=pair)
            assert total.item() == 2 * first + 1


@runs_on(TWO)
def test_a_name_that_comes_again_has_none_of_its_earlier_keys():
    for meeting in "first", "second":
        with groups.own_store("again", ranks.rank(), 2) as client:
            client.set(str(ranks.rank()), meeting)
            assert client.get(str(1 - ranks.rank())).decode() == meeting


@runs_on(TWO)
def test_a_stray_client_does_not_get_at_the_store(monkeypatch):
    def listen_with_stray(listen=network.listen):
        server = listen()
        strays.append(stack.enter_context(socket.create_connection(server.getsockname(), PATIENCE_SECONDS)))
        return server

    def of_paddle(connections=network.connections):
        """A real stray client is another process's."""
        return [connection for connection in connections() if connection.descriptor != strays[0].fileno()]

    strays = []
    monkeypatch.setattr(network, "listen", listen_with_stray)
    monkeypatch.setattr(network, "connections", of_paddle)
    with ExitStack() as stack, store.prefixed(f"stray/{ranks.rank()}") as client:
        client.set("key", b"\0\xff")
        assert (client.get("key"), strays[0].recv(1)) == (b"\0\xff", b"")


@runs_on(TWO)
def test_a_static_programs_communicator_is_made_in_such_a_store_too():
    """Paddle must release the GIL meanwhile, since a thread of ours answers it."""
    with groups.own_store("static", ranks.rank(), 2) as client:
        store.core.CommContextManager.create_gloo_comm_context(client, "static", ranks.rank(), 2)
        assert client.get(f"static/{1 - ranks.rank()}")  # the other rank's address
