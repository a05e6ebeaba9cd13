"""A checkpoint's folder, opened for this rank."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from paddle_ucx import pickles
from paddle_ucx.agreement import together
from paddle_ucx.backend import ranks
from paddle_ucx.checkpoint import audit, filenames, manifest
from paddle_ucx.checkpoint.files import COPY_AGAIN, exists
from paddle_ucx.checkpoint.index import Part, open_part_with, read_headers
from paddle_ucx.checkpoint.locate import locate, names_in, own_file_name, parts_among
from paddle_ucx.errors import CheckpointError, OptimizerGoneError, UnavailableError, some_of
from paddle_ucx.rng import fileformat
from paddle_ucx.rng.snapshot import describe_topology
from paddle_ucx.training import statefile
from paddle_ucx.training.job import JobDescription

_MAX_PICKLE_BYTES = 10_000_000


class Source:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.listing = manifest.read(folder)
        # A file that the manifest lists and that has gone must be missed, not taken for never saved.
        self.names = set(self.listing.files if self.listing else names_in(folder))
        self.job = JobDescription.of(self.listing)
        self.parts = parts_among(sorted(self.names))
        self.state = self._read_state(0)
        saved = self.state and (self.state["world_size"], tuple(map(tuple, self.state["topology"])))
        self.same_layout = saved == (ranks.world_size(), ranks.topology())
        if self.same_layout and ranks.rank():
            self.state = self._read_state(ranks.rank())

    def part(self, name: str) -> Part:
        """With this rank's own tensors, where the ranks saved different ones."""
        if self.has_shares(name):
            self._require_same_layout(name)
            opened = Part(name, self.folder, [], {}, [])
        else:
            opened = open_part_with(locate(self.folder, name, sorted(self.names)), self.listing)
        own = self.state["own"].get(name, {}) if self.state and self.same_layout else {}
        paths = {rank: self.folder / own_file_name(name, rank) for rank in set(own.values())}
        headers = dict(zip(paths, read_headers(list(paths.values()), self.listing), strict=True))
        for key, rank in own.items():
            if key not in headers[rank].tensors:
                raise CheckpointError(paths[rank], f"it lacks {key!r}", COPY_AGAIN)
            opened.tensors[key] = headers[rank].tensors[key]
        return opened

    def has_shares(self, part: str) -> bool:
        """Whether each rank saved its own share of the part's tensors."""
        return bool(self.state and part in self.state["shared_out"])

    def side_files(self) -> list[str]:
        """The listed files that neither the loader nor the RNG's reader will check."""
        return [
            name
            for name in (audit.essential_files(self.listing) if self.listing else ())
            if not name.endswith(".safetensors") and not fileformat.NAME_PATTERN.fullmatch(name)
        ]

    def require_optimizer(self) -> None:
        """Say what is gone, before a loader stumbles over the first file."""
        saved = list(
            filter(
                filenames.is_optimizer_state,
                self.listing.files if self.listing else audit.files_in(self.folder),
            )
        )
        if not saved:
            how = "it was saved without an optimizer" if self.listing else "it has no optimizer files"
            raise OptimizerGoneError.of(self.folder, how)
        if gone := [name for name in saved if not exists(self.folder / name)]:
            raise OptimizerGoneError.of(self.folder, f"its optimizer files {some_of(gone)} are missing")

    def check_together(self, names: Iterable[str]) -> None:
        """A collective call, in which each rank reads some of the files through."""
        if listing := self.listing:
            shares = audit.share_out({name: listing.files[name].size for name in names}, ranks.world_size())
            together("checking a checkpoint", lambda: audit.check(listing, shares[ranks.rank()]))

    def numbers_in(self, name: str) -> dict[str, Any] | None:
        """One of the stock trainers' small pickles, if it was saved."""
        if name not in self.names:
            return None
        raw = manifest.read_small_file(self.folder / name, self.listing, _MAX_PICKLE_BYTES)
        try:
            return dict(pickles.load_numbers(raw))
        except Exception as error:
            raise CheckpointError(self.folder / name, f"it is damaged ({error})", COPY_AGAIN) from None

    def _read_state(self, rank: int) -> dict[str, Any] | None:
        name = statefile.file_name(rank)
        if name not in self.names and not rank:
            return None
        manifest.read_small_file(self.folder / name, self.listing)
        return statefile.FORMAT.read(self.folder / name)

    def _require_same_layout(self, part: str) -> None:
        if self.state and not self.same_layout:
            raise UnavailableError(
                self.folder,
                f"each rank saved its own share of the {part} tensors, on "
                f"{describe_topology(self.state['topology'])}, and they cannot be converted for "
                f"{describe_topology(ranks.topology())}",
                "Resume at the saved parallel layout",
            )
