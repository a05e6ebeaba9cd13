"""Committing a model into a folder that stays in use, such as a trainer's output folder."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from paddle_ucx import storage
from paddle_ucx._util.jsontext import Json
from paddle_ucx.checkpoint import audit, filenames, manifest
from paddle_ucx.checkpoint.formats.headers import read_headers
from paddle_ucx.checkpoint.io.checksums import CHUNK_BYTES, Checksums
from paddle_ucx.checkpoint.io.files import OpenFile
from paddle_ucx.checkpoint.manifest import Manifest
from paddle_ucx.checkpoint.replacing import OldFiles
from paddle_ucx.errors import CheckpointError
from paddle_ucx.storage.placements import LinkedFiles


class PendingModel:
    """One save of a model among a folder's other files. Write into `staging`, `commit`, and `close`."""

    def __init__(self, folder: Path) -> None:
        self._folder = storage.real_path(folder.absolute())
        self._transaction = LinkedFiles(self._folder, partial(OldFiles, overwrite=True))
        self.staging = self._transaction.staging

    def commit(
        self,
        sums: Mapping[str, Checksums],
        job: Mapping[str, Json] | None,
        parts: Mapping[str, Json] | None = None,
    ) -> None:
        """`sums` are those of files that are synced. Any other file is synced and read here."""
        folder = self._folder
        if not (written := audit.complete_checksums(self.staging, sums)):
            return  # a subclass has saved somewhere else
        old_folder = storage.files_folder(folder)
        old = manifest.read_or_empty(old_folder)
        if manifest.has_training_state(old_folder):
            self._require_same_weights(old, written)
            return
        present = _model_files(folder)
        roles = set(map(filenames.role_of, written)) - {None}
        stale = [name for name in present if name in written or filenames.role_of(name) in roles]
        # A base model may lie beside its adapter, and a file that a manifest omits is not read.
        kept = [name for name in present if name not in stale]
        files = audit.compute_checksums(folder, [name for name in kept if name not in old.files])
        files |= {name: old.files[name] for name in kept if name in old.files}
        kept_parts = set(map(filenames.part_in, kept))
        tables = {part: table for part, table in old.parts.items() if part in kept_parts}
        new = Manifest(
            self.staging,
            written,
            job=dict(job) if job else None,
            parts=dict(parts or {}),
            save_id=self._transaction.save_id,
        )
        # The libraries do not know the unfinished mark, but they raise while the configuration is absent.
        in_order = sorted(written, key=lambda name: (filenames.is_model_config(name), ".index." in name))
        self._transaction.replace(
            [*filter(filenames.is_model_config, written), *stale, *written, filenames.LOADERS_CACHE],
            self._access_templates(written, stale),
            manifest.encode(replace(new, files=files | written, parts=tables | new.parts)),
        )
        self._transaction.commit(
            lambda directory: manifest.encode(replace(new, directory=directory)), in_order
        )

    def close(self) -> None:
        self._transaction.close()

    def _access_templates(self, written: Iterable[str], stale: list[str]) -> dict[str, str]:
        """For each new file, the old one whose owner, mode and ACL it gets."""
        templates = {name: stale[0] for name in written if stale and filenames.has_tensors(name)}
        return templates | {name: name for name in written if storage.exists(self._folder / name)}

    def _require_same_weights(self, old: Manifest, written: Mapping[str, Checksums]) -> None:
        """Other weights would not belong to the optimizer's state that is there."""
        others = [
            name for name in filter(filenames.has_tensors, written) if old.files.get(name) != written[name]
        ]
        # A background save lays the same tensors out in other bytes than the library.
        if not all(
            name in old.files and _hold_same_tensors(old.folder / name, self.staging / name)
            for name in others
        ):
            raise CheckpointError(
                self._folder,
                "it is a checkpoint to resume from, and has other weights than the model",
                "Save the model to a folder of its own",
            )


def _hold_same_tensors(first: Path, second: Path) -> bool:
    try:
        (_, ours), (_, theirs) = read_headers([first, second], None)
    except CheckpointError:  # it is an index
        return False
    if {key: (tensor.dtype, tensor.shape, tensor.only_chunk.encoding) for key, tensor in ours.items()} != {
        key: (tensor.dtype, tensor.shape, tensor.only_chunk.encoding) for key, tensor in theirs.items()
    }:
        return False
    with OpenFile(first) as our_file, OpenFile(second) as their_file:
        return all(
            our_file.read(
                tensor.only_chunk.byte_offset + start, size := min(CHUNK_BYTES, tensor.nbytes - start)
            )
            == their_file.read(theirs[key].only_chunk.byte_offset + start, size)
            for key, tensor in ours.items()
            for start in range(0, tensor.nbytes, CHUNK_BYTES)
        )


def _model_files(folder: Path) -> list[str]:
    """Found without a walk through the checkpoints that lie in the folder."""
    names = [name for name in storage.names_in(folder) if not storage.is_folder(folder / name)]
    if storage.is_folder(folder / "model_state"):
        names += (f"model_state/{name}" for name in audit.files_in(folder / "model_state"))
    return list(filter(filenames.role_of, names))
