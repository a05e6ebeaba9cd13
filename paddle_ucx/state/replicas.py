"""Planning a save among the ranks, and checking that their replicas are equal, with one read of each tensor.

Who writes a tensor depends on its digest, and the digest on reading it. So the ranks first expect replicas to
be equal if their first bytes are, and write by that plan. Writers take the digests as they write, and the
others meanwhile. If that shows a difference they plan again, and rewrite the files that change.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from operator import attrgetter
from typing import Any

from paddle_ucx._util.jsontext import Json
from paddle_ucx.backend import ranks
from paddle_ucx.backend.tensors import Memory
from paddle_ucx.checkpoint.formats.native import row_of, spec_of
from paddle_ucx.checkpoint.formats.part_names import STATE_PART
from paddle_ucx.checkpoint.io.digests import Digests
from paddle_ucx.checkpoint.metadata import ShardSpec
from paddle_ucx.checkpoint.planning.save import (
    RankPlan,
    Role,
    SavePlan,
    WriteRequest,
    keys_with_replicas,
    plan_save,
)
from paddle_ucx.distributed.coordinator import Rank0Only, current_coordinator
from paddle_ucx.state.shards import LocalShard, Parts

_TASK = "save"
_plain_fields = attrgetter("dtype", "nbytes", "stage", "digest", "why_unknown", "tensor_parallel_rank")

Requests = dict[str, dict[str, WriteRequest]]  # by part and key


@dataclass(frozen=True)
class Plans:
    """The plan for each part of a checkpoint."""

    local: dict[str, RankPlan]
    overall: dict[str, SavePlan]  # empty on all but rank 0, which alone needs it


class SavePlanner:
    """The plans of one save. Making one is a collective call, and so is each method that gives plans."""

    def __init__(self, parts: Parts) -> None:
        self.digests = Digests()
        coordinator, self._parts = current_coordinator(), parts
        groups = {
            part: {key: shard.request.replica_group for key, shard in shards.items()}
            for part, shards in parts.items()
        }
        replicated, first = coordinator.gather_unique(
            _TASK,
            groups,
            lambda by_rank: {
                part: keys_with_replicas(sent.get(part, {}) for sent in by_rank.values()) for part in parts
            },
        )
        # Ranks with equal groups sent them only once, so those are not among the keys above.
        with_twins = coordinator.reduce(
            _TASK,
            lambda: first,
            lambda firsts: sorted({twin for rank, twin in enumerate(firsts) if twin != rank}),
        )
        self._compared = {
            part: set(groups[part] if first in with_twins else replicated.get(part, ())) for part in parts
        }
        self._has_replicas = bool(with_twins) or any(replicated.values())

    def expected_plans(self) -> Plans:
        return self._plans(self.digests.of_head)

    def compared(self) -> list[Memory]:
        """This rank's tensors that have replicas. `corrected_plans` needs their digests."""
        return [
            shards[key].memory
            for part, shards in self._parts.items()
            for key in filter(self._compared[part].__contains__, shards)
        ]

    def corrected_plans(self) -> Plans | None:
        """None if the expected plans hold. That answer, unlike a plan, does not grow with the job."""

        def digest_pairs() -> list[tuple[str, str, str]]:
            expected, actual = self._requests(self.digests.of_head), self._requests(self.digests.of_all)
            return [
                (f"{part} {key} {request.replica_group}", request.digest, actual[part][key].digest)
                for part, requests in expected.items()
                for key, request in requests.items()
                if request.digest
            ]

        def are_one_to_one(by_rank: dict[int, Any]) -> bool:
            rows = {tuple(row) for sent in by_rank.values() for row in sent}
            return len(rows) == len({row[:2] for row in rows}) == len({row[::2] for row in rows})

        if not self._has_replicas:
            return None
        pairs = current_coordinator().run(_TASK, digest_pairs)
        holds, _ = current_coordinator().gather_unique(_TASK, pairs, are_one_to_one)
        return None if holds else self._plans(self.digests.of_all)

    def _requests(self, digest_of: Callable[[Memory], str]) -> Requests:
        position = ranks.sharding_position()
        return {
            part: {
                key: replace(shard.request, digest=digest_of(shard.memory) + self._identity(shard, position))
                if key in self._compared[part]
                else shard.request
                for key, shard in shards.items()
            }
            for part, shards in self._parts.items()
        }

    def _identity(self, shard: LocalShard, sharding_position: int) -> str:
        """Tells undeclared shards apart whose moments start alike, as those of rare words are zero."""
        if not shard.request.why_unknown:
            return ""
        return f"{self.digests.of_head(shard.weight)} {sharding_position if shard.is_flat else 0}"

    def _plans(self, digest_of: Callable[[Memory], str]) -> Plans:
        def plan(requests: Mapping[int, Requests]) -> dict[str, SavePlan]:
            return {
                part: plan_save(
                    {rank: held.get(part, {}) for rank, held in requests.items()}, part != STATE_PART
                )
                for part in self._parts
                if part not in ("master_weights", STATE_PART)
                or any(held.get(part) for held in requests.values())
            }

        def plan_for_all(sent: dict[int, Any]) -> tuple[Any, Rank0Only[dict[str, SavePlan]]]:
            plans = plan(decoded(sent))
            return {part: _for_ranks(plan) for part, plan in plans.items()}, Rank0Only(plans)

        requests = current_coordinator().run(_TASK, lambda: self._requests(digest_of))
        if current_coordinator().world_size == 1:
            plans = plan({0: requests})
            return Plans({part: plans[part].by_rank[0] for part in plans}, plans)
        (answer, overall), first = current_coordinator().gather_unique(_TASK, encoded(requests), plan_for_all)
        local = {
            part: RankPlan(index, files[str(first)], differing)
            for part, (index, files, differing) in answer.items()
        }
        return Plans(local, overall.get() or {})


def _for_ranks(plan: SavePlan) -> Json:
    """The fields of every `RankPlan`, with those that all have in common only once."""
    rank_files = {str(rank): rank_plan.rank_files for rank, rank_plan in plan.by_rank.items()}
    return plan.by_rank[0].index, rank_files, plan.by_rank[0].differing


def encoded(requests: Requests) -> tuple[Json, Json]:
    """Each distinct list of specs is sent once, as text, and the requests give its number."""
    numbers: dict[tuple[ShardSpec, ...], int] = {}
    rows = {
        part: {
            key: [numbers.setdefault(request.specs, len(numbers)), int(request.role), *_plain_fields(request)]
            for key, request in by_key.items()
        }
        for part, by_key in requests.items()
    }
    return [json.dumps([(spec.global_shape, row_of(spec)) for spec in specs]) for specs in numbers], rows


def decoded(sent: Mapping[int, Any]) -> dict[int, Requests]:
    """Equal requests of different ranks become one object, which the planner looks at only once."""

    @cache
    def request_of(specs: str, role: int, dtype: str, nbytes: int, *rest: Any) -> WriteRequest:
        return WriteRequest(specs_of(specs), dtype, nbytes, Role(role), *rest)

    @cache
    def specs_of(text: str) -> tuple[ShardSpec, ...]:
        return tuple(spec_of(tuple(shape), row) for shape, row in json.loads(text))

    return {
        rank: {
            part: {key: request_of(specs[row[0]], *row[1:]) for key, row in by_key.items()}
            for part, by_key in rows.items()
        }
        for rank, (specs, rows) in sent.items()
    }
