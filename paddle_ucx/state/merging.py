"""The ranks' values at another layout: joining the dicts of pipeline stages, and finding what differs."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import deepcopy
from typing import Any, NamedTuple

from paddle_ucx._util.jsontext import checksum
from paddle_ucx.distributed.coordinator import Coordinator, Rank0Only
from paddle_ucx.distributed.gathering import gather_distinct, text_of
from paddle_ucx.state.values import MAPPINGS, Node, is_reference, references_in

Record = dict[str, Any]  # of one object, with its `state` as a node
Outline = Any  # a digest, or an outline for each member

_TASK = "comparing the ranks' state"
_MAX_MEMBERS = 4096  # a larger dict is compared as a whole, since rank 0 may get one from every rank
_SHOWN = 8
_SMALL_OUTLINE, _FEW_MEMBERS = 1024, 8

_last_outlines: dict[str, Any] = {}  # on rank 0


class Agreement(NamedTuple):
    """What a resume at another layout needs to know, so that it reads few ranks' files."""

    sources: list[int]  # the ranks that have every value between them
    disagreements: dict[str, list[str]]  # by object, some of the values in which ranks differ


def compare(coordinator: Coordinator, records: Mapping[str, Record]) -> Agreement:
    """A collective call. Only rank 0 gets the result, and it fetches only outlines that it has not seen."""
    if coordinator.world_size == 1:
        return Agreement([0], {})

    def outlines() -> list[str]:
        return [text for name, record in records.items() for text in _pieces(name, record.get("state"))]

    def agree(by_rank: list[list[Any]]) -> list[Rank0Only[Agreement] | None]:
        known: dict[str, Outline] = {}
        differing: dict[str, list[str]] = defaultdict(list)
        sources, seen = {0}, set()
        for rank, pieces in enumerate(by_rank):
            for piece in pieces:
                if id(piece) not in seen and _add(known, piece[0], piece[1], "", differing[piece[0]]):
                    sources.add(rank)
                seen.add(id(piece))
        agreement = Agreement(sorted(sources), {name: paths for name, paths in differing.items() if paths})
        return [None if rank else Rank0Only(agreement) for rank in range(len(by_rank))]

    agreed = gather_distinct(coordinator, _TASK, outlines, agree, _last_outlines)
    return agreed.value if agreed else Agreement([0], {})


def merged(by_rank: Sequence[Mapping[str, Record]]) -> dict[str, Record]:
    """Where they differ, the first rank's value counts."""
    records: dict[str, Record] = {}
    for held in by_rank:
        for name, record in held.items():
            first = records.setdefault(name, record)
            if first is not record and "state" in first:
                records[name] = first | {"state": _merged(first["state"], record.get("state"))}
    return records


def fitted(node: Node, live: Node, is_held: Callable[[str], bool]) -> Node:
    """With only the mirrors of the weights that this rank holds, named and ordered as in the live state."""
    if not any(map(_mirrors, references_in(node))) or (members := _members(node)) is None:
        return node
    templates = (_members(live) if _kind(live) == _kind(node) else None) or {}
    mirrors = {label for label, (_, value) in members.items() if _mirrors(value)}
    members = {
        label: (
            templates.get(label, member)[0],
            fitted(member[1], templates.get(label, (None, None))[1], is_held),
        )
        for label, member in members.items()
        if label not in mirrors or is_held(member[1]["like"])
    }
    if mirrors:
        members = {label: members[label] for label in (*templates, *members) if label in members}
    return _with_members(node, members)


def _members(node: Node) -> dict[str, tuple[Node, Node]] | None:
    """Keys and values by a label that is the same at every layout. None if it cannot be joined to another."""
    if _kind(node) in MAPPINGS:
        return {
            value["key"] if _mirrors(value) else json.dumps(key): (key, value) for key, value in node["items"]
        }
    items = node if isinstance(node, list) else node["items"] if _kind(node) == "tuple" else None
    if items is not None and all(map(_mirrors, items)):
        return {value["key"]: (None, value) for value in items}
    return None


def _with_members(node: Node, members: Mapping[str, tuple[Node, Node]]) -> Node:
    items = [list(member) if _kind(node) in MAPPINGS else member[1] for member in members.values()]
    return items if isinstance(node, list) else node | {"items": items}


def _kind(node: Node) -> str:
    return str(node["type"]) if isinstance(node, dict) else type(node).__name__


def _mirrors(node: Node) -> bool:
    return is_reference(node) and "like" in node


def _pieces(name: str, node: Node) -> Iterator[str]:
    """A large outline goes by members. An optimizer's lists of keys stay the same, unlike its rates."""
    text = text_of((name, outline := _outline(node)))
    if len(text) <= _SMALL_OUTLINE or not isinstance(outline, dict) or len(outline) > _FEW_MEMBERS:
        yield text
    else:
        yield from (text_of((name, {"": outline[""], label: outline[label]})) for label in outline if label)


def _outline(node: Node) -> Outline:
    members = _members(node)
    if members is None or (len(members) > _MAX_MEMBERS and not any(references_in(node))):
        return checksum(node)[:16]
    return {"": _kind(node)} | {label: _outline(value) for label, (_, value) in members.items()}


def _add(known: dict[str, Outline], label: str, outline: Outline, path: str, differing: list[str]) -> bool:
    """Returns whether the outline has anything new."""
    if label not in known:
        known[label] = deepcopy(outline)
        return True
    if isinstance(outline, dict) and isinstance(known[label], dict) and outline[""] == known[label][""]:
        news = [_add(known[label], inner, outline[inner], f"{path}[{inner}]", differing) for inner in outline]
        return any(news)
    if outline != known[label] and path not in differing and len(differing) < _SHOWN:
        differing.append(path)
    return False


def _merged(first: Node, second: Node) -> Node:
    members, more = _members(first), _members(second)
    if members is None or more is None or _kind(first) != _kind(second):
        return first
    for label, (key, value) in more.items():
        members[label] = (
            (members[label][0], _merged(members[label][1], value)) if label in members else (key, value)
        )
    return _with_members(first, members)
