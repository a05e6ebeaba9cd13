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

    def to_send(self) -> tuple[Any, ...]:
        """In values that many ranks have in common."""
        return *self._replace(frozen={}), *frozen.packed(self.frozen)

    @classmethod
    def merged(cls, by_rank: Sequence[Sequence[Any]]) -> "JobDescription":
        """From each rank's `to_send`. A value that ranks share is looked at only once."""
        columns = zip(cls._fields, zip(*by_rank, strict=True), strict=False)
        distinct = {name: list({id(value): value for value in sent}.values()) for name, sent in columns}
        dtypes: dict[str, set[str]] = defaultdict(set)
        for by_dtype in distinct["dtypes"]:
            for dtype, keys in by_dtype.items():
                dtypes[dtype].update(keys)
        with_state = set[str]().union(*distinct["with_state"])
        first = cls(*by_rank[0][:-2])
        return first._replace(
            dtypes={dtype: sorted(keys) for dtype, keys in dtypes.items()},
            with_state=sorted(with_state),
            without_state=sorted(set[str]().union(*distinct["without_state"]) - with_state),
            frozen=frozen.merged((sent[-2], sent[-1]) for sent in by_rank),
            flags={name: held[name] for held in reversed(distinct["flags"]) for name in held or ()},
            ties=tied_keys.joined(group for groups in distinct["ties"] for group in groups),
            joined=None
            if first.joined is None
            else {key: held[key] for held in distinct["joined"] for key in held or ()},
        )
