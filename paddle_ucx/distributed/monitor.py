"""A thread on rank 0 that ends a round if a rank is lost, even while rank 0 writes or is in a collective.

It sleeps until ranks say that they have waited for a while, and from then on until a connection ends.
"""

import threading
import time
from contextlib import suppress

from paddle_ucx.backend import liveness, ranks, store, wire
from paddle_ucx.distributed.arrivals import Arrivals
from paddle_ucx.distributed.rounds import NAMESPACES, Namespace, Round, Status, is_over

# A connection may end just as its descriptor's number is taken again, which wakes nobody.
_RESCAN_SECONDS = 15.0
_ALERTS = "alerts"

_starting = threading.Lock()
_thread: threading.Thread | None = None


def start() -> None:
    """On rank 0. It does nothing the second time."""
    global _thread
    with _starting:
        if _thread is None:
            connection = store.connect()
            _thread = threading.Thread(
                target=_run, args=(connection, liveness.Clients(connection)), name="ucx-monitor", daemon=True
            )
            _thread.start()


def watch(connection: store.Store, slow: Round) -> None:
    """Have the monitor look after a round, until an `alert` finds it over."""
    connection.call(wire.reset(_slow_round(slow.namespace), slow.number))
    alert(connection)


def alert(connection: store.Store) -> None:
    number = connection.add(_ALERTS, 1)
    # The one before as well, in case its rank has died just now.
    connection.call(wire.put(_alert(number - 1)), wire.put(_alert(number)))


def _run(connection: store.Store, clients: liveness.Clients) -> None:
    with suppress(ConnectionError):  # the store has gone, which every rank notices
        alerts, slow_rounds = connection.add(_ALERTS, 0), _SlowRounds(connection)
        while True:
            seconds = None
            if waiting := slow_rounds.not_over():
                if clients.scan():
                    for current in waiting:
                        _end_if_lost(connection, clients, current)
                seconds = liveness.SUSPICION_SECONDS / 4 if clients.is_suspicious else _RESCAN_SECONDS
            else:
                clients.relax()
            if connection.wait_or_hang_up(_alert(alerts + 1), seconds, clients.descriptors):
                alerts = connection.add(_ALERTS, 0)
            # A scan looks at every connection, and they often end together.
            time.sleep(0.05 + ranks.world_size() / 2000)


class _SlowRounds:
    """The rounds that ranks have asked the monitor to watch. One that gives up may be a round ahead."""

    def __init__(self, connection: store.Store) -> None:
        self._store = connection
        self._latest = {Round(namespace, 0) for namespace in NAMESPACES}
        self._watched: list[Round] = []

    def not_over(self) -> list[Round]:
        numbers = self._store.call(*(wire.add(_slow_round(namespace), 0) for namespace in NAMESPACES))
        before, self._latest = self._latest, set(map(Round, NAMESPACES, numbers))
        watched = sorted({*self._watched, *self._latest - before})
        statuses = self._store.call(*(wire.add(current.status, 0) for current in watched))
        self._watched = [
            current
            for current, status in zip(watched, statuses, strict=True)
            if Status.SLOW.of(status) and not is_over(status)
        ]
        return self._watched


def _end_if_lost(connection: store.Store, clients: liveness.Clients, current: Round) -> None:
    # A rank that has come to the round holds nobody up.
    if not (missing := Arrivals(connection, current, ranks.world_size()).survey().missing):
        connection.call(wire.put(current.all_arrived))  # the last may have died before it said so
    elif loss := clients.loss(missing):
        current.fail(connection, loss.cause, loss.ended)


def _slow_round(namespace: Namespace) -> str:
    return f"slow/{namespace}"


def _alert(number: int) -> str:
    return f"!{number:x}"
