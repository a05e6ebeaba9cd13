"""Which checkpoint a trainer resumes from, and whether it holds all that the trainer needs."""

import secrets
from pathlib import Path
from typing import Any

from paddle_ucx.agreement import RankLostError, together
from paddle_ucx.backend import ranks
from paddle_ucx.checkpoint import audit
from paddle_ucx.checkpoint.locate import as_path
from paddle_ucx.errors import CheckpointError, RngError, UnavailableError
from paddle_ucx.rng import fileformat, stock
from paddle_ucx.training import folders
from paddle_ucx.training.latest import candidates, pass_over, require_whole
from paddle_ucx.training.resume import open_together
from paddle_ucx.training.source import Source

_TASK = "choosing a checkpoint"


def is_shared(output_dir: str) -> bool:
    """A collective call: whether every rank sees what rank 0 writes there."""
    if ranks.world_size() == 1:
        return True
    folder = as_path(output_dir)

    def make_probe(_: object) -> str:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / (name := f".ucx-probe.{secrets.token_hex(4)}")).touch()
        return name

    probe = folder / together(_TASK, lambda: None, make_probe)

    def remove_probe(seen: list[bool]) -> bool:
        probe.unlink()
        return all(seen)

    return bool(together(_TASK, lambda: folders.appears(probe), remove_probe))


def newest_whole(output_dir: str) -> Source:
    """A collective call, in which the ranks share the reading."""
    for name in together(_TASK, lambda: None, lambda _: [folder.name for folder in candidates(output_dir)]):
        folder = as_path(output_dir) / name
        try:
            return _read_through(folder)
        except RankLostError:
            raise
        except (CheckpointError, RngError) as error:
            pass_over(folder, error)
    raise UnavailableError(
        output_dir,
        "it holds no whole checkpoint",
        "To start anew in that case, pass resume_from_checkpoint=ucx.latest(output_dir)",
    )


def _read_through(folder: Path) -> Source:
    together(_TASK, lambda: None, lambda _: require_whole(folder, checksums=False))
    source = open_together(folder)
    source.check_together(source.listing.files if source.listing else ())
    return source


def require_resumable(source: Source, state_file: str, args: Any, reseeds: bool) -> None:
    """A collective call. The loader checks the shards as it reads them."""
    if args.ignore_load_lr_and_optim:
        return
    if state_file not in source.names:
        raise CheckpointError(
            source.folder / state_file,
            "the trainer's state is missing, so the step is unknown",
            "Use an earlier checkpoint, or set ignore_load_lr_and_optim to start anew from its weights",
        )
    if listing := source.listing:
        needed = [
            name
            for name in listing.files
            if not fileformat.NAME_PATTERN.fullmatch(name)
            and not (reseeds and stock.NAME_PATTERN.fullmatch(name))
        ]
        together(_TASK, lambda: None, lambda _: audit.check_sizes(listing, needed))
        source.check_together(set(needed).intersection(source.side_files()))
