"""The header of any file of tensors: where each tensor lies, without a read of its data."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from paddle_ucx._util.workers import run_all
from paddle_ucx.checkpoint.formats import pickled, safetensors, unsupported
from paddle_ucx.checkpoint.formats.tensor_file import Header
from paddle_ucx.checkpoint.io.checksums import Checksums
from paddle_ucx.checkpoint.io.files import OpenFile
from paddle_ucx.checkpoint.manifest import Manifest, checksums_of
from paddle_ucx.errors import CheckpointError, some_of

# Headers cost round trips, not bandwidth; for a few of them threads cost more than they save.
_FEW_FILES = 8
_HEADER_THREADS = 16
_PICKLE_SUFFIXES = ".pdparams", ".pdopt", ".distcp"


def read_headers(paths: Sequence[Path], manifest: Manifest | None) -> list[Header]:
    """If several files are unusable, the error names them all."""
    tasks = [partial(_header_or_error, path, manifest) for path in paths]
    few = len(paths) <= _FEW_FILES
    outcomes = [task() for task in tasks] if few else run_all(tasks, _HEADER_THREADS, "ucx-header")
    errors = [outcome for outcome in outcomes if isinstance(outcome, CheckpointError)]
    if len(errors) > 1:
        first, others = errors[0], some_of([Path(error.subject).name for error in errors[1:]])
        raise type(first)(first.subject, f"{first.cause} (also unusable: {others})", first.remedy)
    if errors:
        raise errors[0]
    return [outcome for outcome in outcomes if isinstance(outcome, Header)]


def _header_or_error(path: Path, manifest: Manifest | None) -> Header | CheckpointError:
    try:
        return read_header(path, checksums_of(path, manifest))
    except CheckpointError as error:
        return error


def read_header(path: Path, checksums: Checksums | None = None) -> Header:
    with OpenFile(path, listed=checksums) as file:
        start = file.read(0, min(file.fingerprint.size, unsupported.SNIFFED_BYTES))
        # Paddle writes safetensors under any name, and 3.2.0 does so in a flex_checkpoint.
        is_pickle = (
            path.suffix != ".safetensors"
            and not safetensors.is_start(start)
            and (path.suffix in _PICKLE_SUFFIXES or unsupported.starts_a_pickle(start))
        )
        read = pickled.read_header if is_pickle else safetensors.read_header
        return read(file, start, checksums)
