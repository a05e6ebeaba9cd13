"""Which of a tensor's equal replicas writes it, in either of two ways.

Where several ranks can write one file, the files are those of the lowest ranks, and their replicas each take
a range of the bytes. Elsewhere each file has one writer, and the replicas take whole tensors.
"""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import NamedTuple

from paddle_ucx.checkpoint.planning.balance import Load, Runs, balance
from paddle_ucx.checkpoint.planning.save import GroupPlan, Ranks, SavePlan


class FileId(NamedTuple):
    """A part's indexed file of one rank, or the file that is named after that rank."""

    part: str
    owner: int
    is_indexed: bool


Contents = list[tuple[int, int]]  # of a file: the number of a group, and that of one of its copies


class Sharing(NamedTuple):
    """How the writers of one file divide it."""

    runs: Runs  # in proportion to the bytes that each takes
    reserved: list[int]  # the groups whose values only the owner has


def files_of(plans: Mapping[str, SavePlan]) -> dict[FileId, Contents]:
    files: dict[tuple[str, int, bool], Contents] = defaultdict(list)
    for part, plan in plans.items():
        for number, group in enumerate(plan.groups):
            indexed = group.chosen[0][0] if plan.is_indexed else None
            for copy, writer in enumerate(group.writers):
                files[part, writer, copy == indexed].append((number, copy))
    return {FileId(*fields): contents for fields, contents in files.items()}


def share_files(
    plans: Mapping[str, SavePlan], files: Mapping[FileId, Contents], unit: int
) -> dict[FileId, Sharing]:
    """The files that others write with their owners, or for them, `unit` bytes at a time."""
    loads, shared = [], {}
    for file, contents in files.items():
        groups = plans[file.part].groups
        sizes = [
            len(groups[number].keys) * groups[number].copies[copy].request.nbytes for number, copy in contents
        ]
        ranks, reserved = _able_to_write(groups, contents, sizes)
        own = sum(size for (number, _), size in zip(contents, sizes, strict=True) if number in reserved)
        loads.append(Load((file.owner,), own))
        items = max(1, -(-(sum(sizes) - own) // unit))
        shared[file] = len(loads), sorted(reserved)
        loads.append(Load(ranks, min(sum(sizes) - own, unit), items))
    runs = balance(loads)
    return {
        file: Sharing(runs[number], reserved)
        for file, (number, reserved) in shared.items()
        if [rank for rank, _ in runs[number]] != [file.owner]
    }


def share_tensors(
    plans: Mapping[str, SavePlan], together: Mapping[str, Sequence[Collection[str]]]
) -> dict[str, SavePlan]:
    """The plans with other writers. `together` has, by part, indexed keys that must keep one writer."""
    loads: list[Load] = []
    numbered = {part: list(_with_loads(plan, together.get(part, ()), loads)) for part, plan in plans.items()}
    runs = balance(loads)
    return {
        part: replace(
            plans[part],
            groups=[
                piece
                for group, numbers in groups
                for piece in _by_writers(group, [runs[number] for number in numbers])
            ],
        )
        for part, groups in numbered.items()
    }


def _able_to_write(
    groups: Sequence[GroupPlan], contents: Contents, sizes: Sequence[int]
) -> tuple[Ranks, set[int]]:
    """The replicas of most of a file's bytes, and the groups for which some of them have other values."""
    weights = Counter[Ranks]()
    for (number, copy), size in zip(contents, sizes, strict=True):
        weights[groups[number].copies[copy].ranks] += size
    [(ranks, _)] = weights.most_common(1)
    able = set(ranks)
    if len(able) == 1:
        return ranks, set()
    lacking = [
        (number, copy) for number, copy in contents if not able <= set(groups[number].copies[copy].ranks)
    ]
    # Each writer works out the header from its own tensors, so it must hold them all in the same form.
    for number, copy in lacking:
        copies = groups[number].copies
        own, equal = copies[copy]
        alike = [
            held.ranks
            for held in copies
            if own.specs
            and (held.request.nbytes, held.request.dtype, held.request.specs)
            == (own.nbytes, own.dtype, own.specs)
        ]
        able &= set(equal).union(*alike)
    reserved = {number for number, copy in lacking if not able <= set(groups[number].copies[copy].ranks)}
    return tuple(sorted(able)), reserved


def _with_loads(
    plan: SavePlan, together: Sequence[Collection[str]], loads: list[Load]
) -> Iterator[tuple[GroupPlan, list[int]]]:
    """Adds the plan's loads, and yields each group with the number of the load of each of its copies."""
    bundle_of = {key: len(loads) + number for number, keys in enumerate(together) for key in keys}
    loads += [Load((), 0)] * len(together)
    for group in plan.groups:
        by_bundle = defaultdict(list)
        for key in group.keys:
            by_bundle[bundle_of.get(key)].append(key)
        for bundle, keys in by_bundle.items():
            numbers = []
            for copy, (request, ranks) in enumerate(group.copies):
                if bundle is None or copy != group.chosen[0][0]:
                    numbers.append(len(loads))
                    loads.append(Load(ranks, request.nbytes, len(keys)))
                else:
                    numbers.append(bundle)
                    before = loads[bundle]
                    common = tuple(sorted(set(ranks).intersection(before.ranks or ranks)))
                    loads[bundle] = Load(common, before.nbytes + request.nbytes * len(keys))
            yield group._replace(keys=keys), numbers


def _by_writers(group: GroupPlan, runs: Sequence[Runs]) -> Iterator[GroupPlan]:
    """Cut wherever a copy's writer changes. A copy's last writer takes all the keys that are left."""
    changes = [list(accumulate(count for _, count in taken[:-1])) for taken in runs]
    for start, stop in pairwise(sorted({0, len(group.keys)}.union(*changes))):
        writers = [taken[bisect_right(edges, start)][0] for taken, edges in zip(runs, changes, strict=True)]
        yield group._replace(keys=group.keys[start:stop], writers=writers)
