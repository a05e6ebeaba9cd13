"""How much more memory this process can take. Too much gets it killed, with no error to catch."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_RESERVE = 0.1  # of the limit, for training itself and for the pages that a save writes
# The limit, the usage, and the prefix of the fields in memory.stat, under cgroup v2 and v1.
_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def spare_bytes(root: Path = Path("/")) -> int:
    """Within the host's memory and every limit of a container or a scheduler. Cached files count as free."""
    host = _numbers(root / "proc/meminfo")
    limits = [(host["MemTotal:"] << 10, host["MemAvailable:"] << 10), *_cgroup_limits(root)]
    return min(free - int(_RESERVE * limit) for limit, free in limits)


def _cgroup_limits(root: Path) -> Iterator[tuple[int, int]]:
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controller, name = line.split(":", 2)
        if controller not in _FILES:
            continue
        limit_file, usage_file, prefix = _FILES[controller]
        group = Path(name.lstrip("/"))
        # Slurm limits a group above the task's, and a container sees its own as the topmost.
        for folder in (root / "sys/fs/cgroup" / controller / above for above in (group, *group.parents)):
            with suppress(OSError, ValueError, KeyError):  # it has no limit
                limit, usage = (int((folder / file).read_text()) for file in (limit_file, usage_file))
                kinds = _numbers(folder / "memory.stat")
                yield limit, limit - usage + kinds[f"{prefix}inactive_file"] + kinds[f"{prefix}active_file"]


def _numbers(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, path.read_text().splitlines())}
