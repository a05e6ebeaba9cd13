"""What a manifest says of the job that saved, so that a resume can tell what it would lose."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from paddle_ucx.checkpoint import tied_keys
from paddle_ucx.checkpoint.manifest import Manifest
from paddle_ucx.state import frozen


class JobDescription(NamedTuple):
    """The optimizer, dtypes and adapter of one rank, or of all. Keys are those of the state dict."""

    optimizer: str | None  # its class
    lr_scheduler: str | None
    dtypes: dict[str, list[str]]  # the keys that have each
    with_state: list[str]  # the optimizer has state for them
    without_state: list[str]  # it holds them, and has not updated them yet
    adapter: dict[str, Any] | None = None  # its settings
    frozen: Mapping[str, Any] = {}  # the digests of the weights that the checkpoint leaves out
    flags: dict[str, Any] | None = None  # see `self_init.flags_of`
    ties: Sequence[Sequence[str]] = ()  # for each tied weight, all of its names
    joined: dict[str, Any] | None = None  # of a trainer: see `formats.fused`

    @classmethod
    def of(cls, manifest: Manifest | None) -> "JobDescription | None":
        if not manifest or not manifest.job:
            return None
        return cls(**{name: manifest.job[name] for name in cls._fields if name in manifest.job})

    @classmethod
    def merged(cls, by_rank: Mapping[int, Any]) -> "JobDescription":
        jobs = [cls(*fields) for fields in by_rank.values()]
        dtypes: dict[str, set[str]] = defaultdict(set)
        for job in jobs:
            for dtype, keys in job.dtypes.items():
                dtypes[dtype].update(keys)
        with_state = {key for job in jobs for key in job.with_state}
        return jobs[0]._replace(
            dtypes={dtype: sorted(keys) for dtype, keys in dtypes.items()},
            with_state=sorted(with_state),
            without_state=sorted({key for job in jobs for key in job.without_state} - with_state),
            frozen=frozen.merged(job.frozen for job in jobs),
            flags={name: flags for job in reversed(jobs) for name, flags in (job.flags or {}).items()},
            ties=tied_keys.joined(group for job in jobs for group in job.ties),
            joined=None
            if jobs[0].joined is None
            else {key: record for job in jobs for key, record in (job.joined or {}).items()},
        )
