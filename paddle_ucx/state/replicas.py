"""Planning a save among the ranks, and checking that their replicas are equal, with one read of each tensor.

Who writes a tensor depends on its digest, and the digest on reading it. So the ranks first expect replicas to
be equal if their first bytes are, and write by that plan. Writers take the digests as they write, and the
others meanwhile. If that shows a difference they plan again, and rewrite the files that change.

Each rank keeps the plan under its own requests, with a token that rank 0 has drawn for it. A later save uses
it only if every rank finds that same token, and if the replicas differ exactly as they did.
"""

import json
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from operator import attrgetter
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from paddle_ucx._util.jsontext import Json
from paddle_ucx.checkpoint.formats.native import row_of, spec_of
from paddle_ucx.checkpoint.io import checksums
from paddle_ucx.checkpoint.metadata import ShardSpec
from paddle_ucx.checkpoint.planning.replica_sets import Drift, Labels, drift_of, labels_of
from paddle_ucx.checkpoint.planning.save import Holdings, Role, WriteRequest
from paddle_ucx.distributed.coordinator import Coordinator, current_coordinator
from paddle_ucx.distributed.gathering import gather_distinct, text_of
from paddle_ucx.state.save_layout import Convert, JobHoldings, Rules, SaveLayout
from paddle_ucx.state.tensor_files import RankPlan, keys_in

_TASK = "save"
_CACHED_PLANS = 4  # a job may save several models in turn
_plain_fields = attrgetter("dtype", "nbytes", "stage", "digest", "why_unknown", "tensor_parallel_rank")

Requests = dict[str, dict[str, WriteRequest]]  # by part and key
DigestsOf = Callable[[str, Sequence[str]], Sequence[str]]  # takes a part and some of its keys
_Drifts = dict[int, Drift]  # by the number of the replica set


@dataclass(frozen=True)
class Plans:
    """The plan for each part of a checkpoint."""

    local: dict[str, RankPlan]
    overall: SaveLayout | None  # on rank 0, which alone needs it


class _Known(NamedTuple):
    """What a rank keeps from one save to the next."""

    token: str = ""
    compared: Sequence[tuple[str, list[str]]] = ()  # the part and the keys of each of its replica sets
    plans: Plans | None = None
    held: JobHoldings | None = None  # on rank 0, as is the next
    heads: _Drifts | None = None  # how the replicas' first bytes differed


_caches: WeakKeyDictionary[Coordinator, dict[object, _Known]] = WeakKeyDictionary()


class SavePlanner:
    """The plans of one save. Each method that gives plans is a collective call.

    Args:
        heads: Digests of the tensors' first bytes.
        wholes: Digests of all their bytes.
    """

    def __init__(
        self,
        holdings: Mapping[str, Holdings],
        rules: Rules,
        convert: Convert,
        heads: DigestsOf,
        wholes: DigestsOf,
    ) -> None:
        self._holdings, self._rules, self._convert = holdings, rules, convert
        self._heads, self._wholes = heads, wholes
        self._cache, self._key = _caches.setdefault(current_coordinator(), {}), (rules, *holdings.items())
        self._known = self._cache.get(self._key, _Known())

    @property
    def compared(self) -> Sequence[tuple[str, list[str]]]:
        """By part, this rank's keys that have replicas. `corrected_plans` needs their digests."""
        return self._known.compared

    def expected_plans(self) -> Plans:
        def plan(heads: _Drifts) -> SaveLayout | None:
            known = self._known
            last = known.plans and known.plans.overall
            self._known = known._replace(heads=heads)
            # The last plan may be a corrected one, which also knows of differences after the first bytes.
            return (
                None
                if last and heads == known.heads and last.converts_alike(self._convert)
                else self._plan(heads)
            )

        if not self._compare(self._heads, plan):
            self._describe()
            self._compare(self._heads, plan)
        assert self._known.plans
        return self._known.plans

    def corrected_plans(self) -> Plans | None:
        """None if the expected plans hold."""
        expected = self._known.plans

        def plan(drifts: _Drifts) -> SaveLayout | None:
            last = expected and expected.overall
            return None if last and drifts == last.drifts else self._plan(drifts)

        self._compare(self._wholes, plan)
        return None if self._known.plans is expected else self._known.plans

    def _plan(self, drifts: _Drifts) -> SaveLayout:
        assert self._known.held
        return SaveLayout(self._known.held, drifts, self._convert)

    def _describe(self) -> None:
        """Tell rank 0 what this rank holds, and learn with whom to compare it."""
        self._known = _Known()

        def texts() -> list[str]:
            fields = (field for holdings in self._holdings.values() for field in _fields_of(holdings))
            return list(map(text_of, ((self._rules, list(self._holdings)), *fields)))

        def find_replicas(by_rank: list[list[Any]]) -> list[Json]:
            decoder, token = _Decoder(), secrets.token_hex(8)
            holdings = [
                {part: decoder.holdings(*fields[3 * at : 3 * at + 3]) for at, part in enumerate(parts)}
                for (_, parts), *fields in by_rank
            ]
            given = [Rules(*sent[0][0]) for sent in by_rank]
            rules = Rules(
                all(rule.shares_files for rule in given), any(rule.keeps_one_file for rule in given)
            )
            self._known = _Known(held=(held := JobHoldings(holdings, rules)))
            return [(token, comparisons) for comparisons in held.comparisons()]

        token, (groups, sets) = gather_distinct(current_coordinator(), _TASK, texts, find_replicas)
        compared = [
            (part, sorted(keys_in(numbers, self._holdings[part].keys, groups[part])))
            for part, numbers in sets
        ]
        self._known = self._known._replace(token=token, compared=compared)

    def _compare(self, digests_of: DigestsOf, plan: Callable[[_Drifts], SaveLayout | None]) -> bool:
        """Take a new plan, if `plan` makes one on rank 0. False unless all ranks know of the same one."""
        coordinator, known = current_coordinator(), self._known
        variants: dict[int, Labels] = {}  # on rank 0, of the sets whose ranks differ
        made: list[SaveLayout] = []

        def digest_sets() -> list[str]:
            joined = ("".join(digests_of(part, keys)).encode() for part, keys in known.compared)
            return [known.token, *(checksums.digest([text]) for text in joined)]

        def compare_sets(by_rank: list[list[str]]) -> Sequence[Json]:
            if not known.held or any(sent[0] != known.token for sent in by_rank):
                return ["unknown"] * len(by_rank)
            variants.update(_variants(known.held, by_rank))
            return _wanted(known.held, variants) if variants else answers({})

        def digest_keys() -> list[Sequence[str]] | None:
            return [digests_of(*known.compared[position]) for position in reply["send"]] or None

        def compare_keys(by_rank: list[Any]) -> Sequence[Json]:
            assert known.held
            return answers(_drifts(known.held, variants, by_rank))

        def answers(drifts: _Drifts) -> Sequence[Json]:
            if (layout := plan(drifts)) is None:
                return [None] * coordinator.world_size
            made.append(layout)
            token = secrets.token_hex(8)
            return [{"token": token, "parts": parts} for parts in layout.assignments()]

        reply: Any = coordinator.scatter(_TASK, digest_sets, compare_sets)
        if reply == "unknown":
            return False
        if reply and "send" in reply:
            reply = coordinator.scatter(_TASK, digest_keys, compare_keys)
        if reply:
            self._keep(reply["token"], reply["parts"], made[0] if made else None)
        return True

    def _keep(self, token: str, assigned: Mapping[str, Any], layout: SaveLayout | None) -> None:
        keys = {part: holdings.keys for part, holdings in self._holdings.items()}
        local = {part: RankPlan(part, keys.get(part, ()), fields) for part, fields in assigned.items()}
        self._known = self._known._replace(token=token, plans=Plans(local, layout))
        self._cache.pop(self._key, None)
        self._cache[self._key] = self._known
        if len(self._cache) > _CACHED_PLANS:
            del self._cache[next(iter(self._cache))]


def _variants(held: JobHoldings, by_rank: Sequence[Sequence[str]]) -> dict[int, Labels]:
    digests: list[list[str]] = [[] for _ in held.sets]
    for numbers, (_, *sent) in zip(held.sets_of, by_rank, strict=True):
        for number, digest in zip(numbers, sent, strict=True):
            digests[number].append(digest)
    return {number: labels for number, labels in enumerate(map(labels_of, digests)) if any(labels)}


def _senders(held: JobHoldings, variants: Mapping[int, Labels]) -> list[list[int]]:
    """For each rank, the sets in which it is the first with its digest."""
    senders: list[list[int]] = [[] for _ in held.by_rank]
    for number, labels in variants.items():
        for rank in dict(zip(labels[::-1], held.sets[number].ranks[::-1], strict=True)).values():
            senders[rank].append(number)
    return senders


def _wanted(held: JobHoldings, variants: Mapping[int, Labels]) -> list[Json]:
    return [
        {"send": list(map(own.index, numbers))}
        for own, numbers in zip(held.sets_of, _senders(held, variants), strict=True)
    ]


def _drifts(held: JobHoldings, variants: Mapping[int, Labels], by_rank: Sequence[Any]) -> _Drifts:
    digests: dict[int, list[list[str]]] = {number: [] for number in variants}
    for numbers, sent in zip(_senders(held, variants), by_rank, strict=True):
        for number, of_keys in zip(numbers, sent or (), strict=True):
            digests[number].append(of_keys)
    return {
        number: drift_of(variants[number], held.compared_keys(number), digests[number]) for number in variants
    }


def encoded(requests: Requests) -> Json:
    return {part: _fields_of(Holdings.of(by_key)) for part, by_key in requests.items()}


def decoded(sent: Mapping[int, Any]) -> dict[int, Requests]:
    decoder = _Decoder()

    def by_key(fields: Any) -> dict[str, WriteRequest]:
        keys, numbers, requests = decoder.holdings(*fields)
        return {key: requests[number] for key, number in zip(keys, numbers, strict=True)}

    return {rank: {part: by_key(fields) for part, fields in parts.items()} for rank, parts in sent.items()}


def _fields_of(holdings: Holdings) -> tuple[Json, Json, Json]:
    def text(specs: Iterable[ShardSpec]) -> str:
        return text_of([(spec.global_shape, row_of(spec)) for spec in specs])

    rows: Json = [
        [text(request.specs), int(request.role), *_plain_fields(request)] for request in holdings.requests
    ]
    return holdings.keys, holdings.numbers, rows


class _Decoder:
    """Equal requests of different ranks become one object, which the planner looks at only once."""

    def __init__(self) -> None:
        self._lists: dict[int, list[WriteRequest]] = {}

        @cache
        def request_of(specs: str, role: int, dtype: str, nbytes: int, *rest: Any) -> WriteRequest:
            return WriteRequest(specs_of(specs), dtype, nbytes, Role(role), *rest)

        @cache
        def specs_of(text: str) -> tuple[ShardSpec, ...]:
            return tuple(spec_of(tuple(shape), row) for shape, row in json.loads(text))

        self._request_of = request_of

    def holdings(self, keys: list[str], numbers: list[int], rows: list[Any]) -> Holdings:
        if id(rows) not in self._lists:
            self._lists[id(rows)] = [self._request_of(*row) for row in rows]
        return Holdings(keys, numbers, self._lists[id(rows)])
