"""Renaming a checkpoint's keys as they are loaded, and finding the renaming that would fit a target."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping
from itertools import islice

from paddle_ucx.checkpoint.metadata import CheckpointMetadata
from paddle_ucx.errors import CheckpointError, some_of

Rename = Mapping[str, str] | Callable[[str], str | None]

_MAX_PREFIXES = 4
_SAMPLED_KEYS = 2000


def renamed(part: CheckpointMetadata, rename: Rename) -> CheckpointMetadata:
    """A function leaves a key out by returning None."""
    stored = list(dict.fromkeys([*part.tensors, *part.per_rank]))
    new_name = rename if callable(rename) else _by_prefixes(_checked(rename, stored))
    keys: dict[str, str] = {}
    for key in stored:
        if (name := new_name(key)) is None:
            continue
        if not isinstance(name, str):
            raise CheckpointError("rename", f"it gives {name!r} for {key!r}", "Return a string, or None")
        if keys.setdefault(name, key) != key:
            raise CheckpointError(
                "rename", f"it gives {name!r} for both {keys[name]!r} and {key!r}", "Keep them apart"
            )
    return part.with_keys({key: name for name, key in keys.items()}.get)


def fitting(stored: Collection[str], wanted: Collection[str]) -> dict[str, str]:
    """The prefixes after whose exchange one side has all keys of the other. Empty if there are none."""
    stored, wanted = set(stored), set(wanted)
    if stored <= wanted or wanted <= stored:
        return {}
    prefixes: dict[str, str] = {}
    for _ in range(_MAX_PREFIXES):
        new_name = _by_prefixes(prefixes)
        names = {key: new_name(key) for key in stored}
        unexpected = [key for key, name in names.items() if name not in wanted]
        if not (exchange := _commonest(unexpected, wanted - set(names.values()))):
            break
        prefixes[exchange[0]] = exchange[1]
        # Keys that fit already must stay as they are.
        for key in stored & wanted:
            if key.startswith(exchange[0]) and (kept := _one_level_below(exchange[0], key)) not in prefixes:
                prefixes[kept] = kept
        new_names = set(map(_by_prefixes(prefixes), stored))
        if len(new_names) == len(stored) and (new_names <= wanted or wanted <= new_names):
            return prefixes
    return {}


def _checked(prefixes: object, stored: list[str]) -> Mapping[str, str]:
    if not isinstance(prefixes, Mapping) or not all(
        isinstance(text, str) for pair in prefixes.items() for text in pair
    ):
        raise CheckpointError(
            "rename", "it is no dict of strings and no function", "Map stored prefixes to the target's"
        )
    for prefix in prefixes:
        if not any(key.startswith(prefix) for key in stored):
            raise CheckpointError(
                "rename", f"no key starts with {prefix!r}", f"Give a prefix of {some_of(stored, 3)}"
            )
    return prefixes


def _by_prefixes(prefixes: Mapping[str, str]) -> Callable[[str], str]:
    longest_first = sorted(prefixes, key=len, reverse=True)

    def new_name(key: str) -> str:
        prefix = next(filter(key.startswith, longest_first), None)
        return key if prefix is None else prefixes[prefix] + key.removeprefix(prefix)

    return new_name


def _commonest(unexpected: list[str], missing: Collection[str]) -> tuple[str, str] | None:
    """The two prefixes that remain most often when such keys are paired by their longest common end."""
    by_end = defaultdict(list)
    for key in sorted(missing):
        for end in _ends(key):
            by_end[end].append(key)
    votes = Counter[tuple[str, str]]()
    for key in islice(sorted(unexpected), _SAMPLED_KEYS):
        for end in islice(filter(by_end.__contains__, _ends(key)), 1):
            votes.update((key.removesuffix(end), other.removesuffix(end)) for other in by_end[end][:8])
    # Numbers tell layers apart, and to exchange those is no matter of a prefix.
    named = [pair for pair, _ in votes.most_common() if _numbers_in(pair[0]) == _numbers_in(pair[1])]
    return named[0] if named else None


def _ends(key: str) -> list[str]:
    pieces = key.split(".")
    return [".".join(pieces[start:]) for start in range(len(pieces))]


def _numbers_in(prefix: str) -> list[str]:
    return list(filter(str.isdecimal, prefix.split(".")))


def _one_level_below(prefix: str, key: str) -> str:
    head, dot, _ = key.removeprefix(prefix).partition(".")
    return prefix + head + dot
