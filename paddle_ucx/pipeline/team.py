"""The ranks of one pipeline, and how they begin and end a step together."""

import secrets
from typing import Any

from paddle_ucx.agreement import together
from paddle_ucx.backend import fleet_pipeline, network, ranks
from paddle_ucx.errors import PipelineError
from paddle_ucx.pipeline.links import Links, connect, neighbours


class Team:
    def __init__(self) -> None:
        """Every rank of the job must make its team at once."""
        self.ranks = fleet_pipeline.pipeline_ranks()
        self.position = self.ranks.index(ranks.rank())
        self.pipelines = [self.ranks]
        self._parent: int | None = None
        self._children: list[int] = []
        self.links = Links(ranks.rank(), self._connect() if ranks.world_size() > 1 else {})
        self._next = self.ranks[self.position + 1 : self.position + 2]

    def _connect(self) -> dict[int, Any]:
        with network.listen() as listener:
            own = [self.ranks, network.own_host(), listener.getsockname()[1]]
            secret, everyone = together("connecting", lambda: own, lambda all_: [secrets.token_hex(16), all_])
            self.pipelines = [one[0] for rank, one in enumerate(everyone) if one[0][0] == rank]
            self._parent, self._children = neighbours(ranks.rank(), self.pipelines)
            parent = None
            if self._parent is not None:
                _, host, port = everyone[self._parent]
                parent = self._parent, host, port
            try:
                return connect(ranks.rank(), listener, parent, self._children, secret)
            except OSError as error:
                raise PipelineError(
                    f"rank {ranks.rank()}",
                    f"it cannot connect with the ranks {[*(parent or ())[:1], *self._children]} ({error})",
                    "The hosts must be able to open TCP connections to each other, on any port",
                ) from error

    def from_first(self, value: Any) -> Any:
        """The value of the pipeline's first rank, which does not wait."""
        if self.position:
            value = self.links.take(self.ranks[self.position - 1], "from first")
        for later in self._next:
            self.links.tell(later, "from first", value)
        return value

    def to_first(self, values: list[Any]) -> list[Any]:
        """On the first rank the values of all, once all have called this."""
        for later in self._next:
            values = values + self.links.take(later, "to first")
        if self.position:
            self.links.tell(self.ranks[self.position - 1], "to first", values)
        return values

    def true_on_all(self, value: bool) -> bool:
        return bool(self.from_first(all(self.to_first([value]))))

    def wait_for_other_pipelines(self) -> None:
        """For first ranks. Gloo would not wait for a slow replica, nor a card notice a dead one."""
        others = [child for child in self._children if child not in self.ranks]
        for child in others:
            self.links.take(child, "arrived")
        if self._parent is not None:
            self.links.tell(self._parent, "arrived")
            self.links.take(self._parent, "go on")
        for child in others:
            self.links.tell(child, "go on")
