"""Rank 0's plan for all parts of a save, and what each rank is told of it."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

from paddle_ucx._util.jsontext import Json
from paddle_ucx.checkpoint.formats import native, unified
from paddle_ucx.checkpoint.formats.part_names import STATE_PART, index_name, rank_file_name
from paddle_ucx.checkpoint.io.checksums import CHUNK_BYTES
from paddle_ucx.checkpoint.planning import replica_sets, writers
from paddle_ucx.checkpoint.planning.replica_sets import Drift
from paddle_ucx.checkpoint.planning.save import GroupPlan, Holdings, KeyGroup, group_keys, plan_groups
from paddle_ucx.checkpoint.planning.writers import FileId
from paddle_ucx.state.pretrained import Conversion, Table

# From the model's whole tensors, and the lowest rank that has each.
Convert = Callable[[Table, Mapping[str, int]], Conversion | None]


class Rules(NamedTuple):
    """What the storage and the loaders allow."""

    shares_files: bool = False  # whether several ranks can write one file
    keeps_one_file: bool = False  # whether an indexed part that one rank holds must stay in one file


class JobHoldings:
    """What all ranks hold. It stays the same from one save to the next, unlike their values."""

    def __init__(self, by_rank: Sequence[Mapping[str, Holdings]], rules: Rules) -> None:
        """A rank may lack a part, which the ranks find out and refuse together."""
        self.by_rank, self.rules = by_rank, rules
        self.keys: dict[str, list[str]] = {}
        self.groups: dict[str, list[KeyGroup]] = {}
        for part in by_rank[0]:
            keys, groups = group_keys({rank: held[part] for rank, held in enumerate(by_rank) if part in held})
            if keys or part not in ("master_weights", STATE_PART):
                self.keys[part], self.groups[part] = keys, groups
        self.sets = replica_sets.replica_sets(self.groups)
        self.sets_of: list[list[int]] = [[] for _ in by_rank]  # the numbers of each rank's
        for number, replicas in enumerate(self.sets):
            for rank in replicas.ranks:
                self.sets_of[rank].append(number)

    def compared_keys(self, number: int) -> list[str]:
        part, _, groups = self.sets[number]
        return sorted(key for group in groups for key in self.groups[part][group].keys)

    def comparisons(self) -> list[Json]:
        """For each rank: the group of each of its keys, and each of its replica sets' part and groups."""
        numbering = {part: _Numbering(groups) for part, groups in self.groups.items()}
        return [
            (
                {
                    part: numbering[part].of(held[part])
                    for part in {self.sets[number].part for number in numbers}
                },
                [(self.sets[number].part, self.sets[number].groups) for number in numbers],
            )
            for held, numbers in zip(self.by_rank, self.sets_of, strict=True)
        ]


class SaveLayout:
    """Every file of a save with its writers, given the replicas that differ."""

    def __init__(self, held: JobHoldings, drifts: Mapping[int, Drift], convert: Convert) -> None:
        self._held, self.drifts = held, drifts
        self.plans = {}
        for part, groups in held.groups.items():
            pairs = [
                (held.sets[number], drifts[number]) for number in drifts if held.sets[number].part == part
            ]
            divided = replica_sets.with_drift(groups, pairs)
            self.plans[part] = plan_groups(held.keys[part], divided, part != STATE_PART)
        self._model: tuple[Table, dict[str, int]] | None = None
        if (model := self.plans.get("model")) and model.is_indexed:
            self._model = (
                {key: (whole.dtype, whole.shape) for key, whole in model.tensors.items()},
                model.index,
            )
        self.conversion = convert(*self._model) if self._model else None
        if not held.rules.shares_files:
            self.plans = writers.share_tensors(
                self.plans, {part: self._together(part) for part in self.plans}
            )
        self._files = writers.files_of(self.plans)
        self._names = _names_of(self._files, self.conversion is not None)

    def converts_alike(self, convert: Convert) -> bool:
        """Another model may have the same keys, and other rules."""
        return self._model is None or convert(*self._model) == self.conversion

    def assignments(self) -> list[dict[str, Any]]:
        """For each rank and part, what makes its `RankPlan`."""
        answers: list[dict[str, Any]] = [{} for _ in self._held.by_rank]
        for part, plan in self.plans.items():
            numbering = _Numbering(plan.groups)
            for answer, held in zip(answers, self._held.by_rank, strict=True):
                groups = numbering.of(held[part]) if part in held else []
                answer[part] = {"is_indexed": plan.is_indexed, "groups": groups, "writers": [], "files": []}
            for number, group in enumerate(plan.groups):
                for copy, (writer, (_, ranks)) in enumerate(zip(group.writers, group.copies, strict=True)):
                    if not plan.is_indexed or copy != group.chosen[0][0]:
                        for rank in ranks:
                            answers[rank][part]["writers"] += number, writer
            answers[0][part]["differing"] = plan.differing
        shared = (
            writers.share_files(self.plans, self._files, CHUNK_BYTES) if self._held.rules.shares_files else {}
        )
        for file, contents in self._files.items():
            numbers = [number for number, _ in contents]
            fields = self._names[file], numbers, self._conversion_in(file, numbers)
            for rank, share in _shares(file.owner, shared.get(file)).items():
                answers[rank][file.part]["files"].append((*fields, share))
        return answers

    @cached_property
    def tables(self) -> dict[str, Any]:
        """The manifest's `parts`."""
        return {
            part: native.table_of(plan.tensors, plan.per_rank, partial(rank_file_name, part))
            for part, plan in self.plans.items()
            if not plan.is_indexed
        }

    @cached_property
    def indexes(self) -> dict[str, bytes]:
        """By name, for the parts whose tensors are all whole."""
        texts = {}
        for part, plan in self.plans.items():
            if plan.is_indexed:
                conversion = self.conversion if part == "model" else None
                index = conversion.by_stored_key(plan.index) if conversion else plan.index
                files = {key: self._names[FileId(part, rank, True)] for key, rank in index.items()}
                has_masters = "master_weights" in self.plans
                texts[index_name(part)] = unified.index_text(part, files, plan.total_bytes, has_masters)
        return texts

    def _together(self, part: str) -> Sequence[Collection[str]]:
        plan = self.plans[part]
        if self._held.rules.keeps_one_file and plan.is_indexed and len(set(plan.index.values())) == 1:
            return [plan.keys]
        return self.conversion.joined_keys() if self.conversion and part == "model" else []

    def _conversion_in(self, file: FileId, numbers: list[int]) -> Conversion | None:
        if not (self.conversion and file.part == "model" and file.is_indexed):
            return None
        groups = self.plans[file.part].groups
        return self.conversion.of_keys(key for number in numbers for key in groups[number].keys)


class _Numbering:
    """The number of each key's group. Ranks with the same keys get one list."""

    def __init__(self, groups: Sequence[KeyGroup | GroupPlan]) -> None:
        self._by_key = {key: number for number, group in enumerate(groups) for key in group.keys}
        self._lists: dict[int, list[int]] = {}

    def of(self, holdings: Holdings) -> list[int]:
        if id(holdings.keys) not in self._lists:
            self._lists[id(holdings.keys)] = list(map(self._by_key.__getitem__, holdings.keys))
        return self._lists[id(holdings.keys)]


def _shares(owner: int, sharing: writers.Sharing | None) -> dict[int, Json]:
    """By writer, the fields of a `Share` with groups for keys. None is the whole file."""
    if sharing is None:
        return {owner: None}
    runs, reserved = sharing
    if len(runs) == 1 and not reserved:
        return {runs[0][0]: None}
    total, start = sum(count for _, count in runs), 0
    shares: dict[int, Json] = {owner: (0, 0, total, reserved, True)} if reserved else {}
    for rank, count in runs:
        shares[rank] = start, start + count, total, reserved, rank == owner
        start += count
    return shares


def _names_of(files: Collection[FileId], is_converted: bool) -> dict[FileId, str]:
    names = {file: rank_file_name(file.part, file.owner) for file in files if not file.is_indexed}
    indexed = defaultdict(list)
    for file in sorted(set(files) - names.keys()):
        indexed[file.part].append(file)
    for part, numbered in indexed.items():
        # PaddleFormers' from_pretrained reads all safetensors in a folder, and these have the weights' keys.
        inner = f"{part}/" if is_converted and part == "master_weights" else ""
        for number, file in enumerate(numbered, 1):
            names[file] = f"{inner}{part}-{number:05}-of-{len(numbered):05}.safetensors"
    return names
