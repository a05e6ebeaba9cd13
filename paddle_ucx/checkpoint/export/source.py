"""What is exported: the parts of a checkpoint, and the files that go with its model."""

import logging
import re
from collections.abc import Collection, Mapping
from functools import cached_property
from pathlib import Path

from paddle_ucx import storage
from paddle_ucx.checkpoint import filenames, manifest
from paddle_ucx.checkpoint.export import configs, master_weights
from paddle_ucx.checkpoint.export.configs import Config
from paddle_ucx.checkpoint.export.streaming import Streamer
from paddle_ucx.checkpoint.formats import detect, flex
from paddle_ucx.checkpoint.formats.dispatch import read_part
from paddle_ucx.checkpoint.formats.part_names import FLEX_FOLDERS
from paddle_ucx.checkpoint.metadata import StoredTensor
from paddle_ucx.errors import CheckpointError, some_of
from paddle_ucx.storage import PathLike
from paddle_ucx.storage.names import STEP_FOLDER

ADAPTER_KEY = re.compile(r"(^|\.)(lora_[AB]+|lokr_w\w+|vera_\w+|prefix_encoder)($|\.)")
LORA_CONFIG = "lora_config.json"

_TOKENIZER = re.compile(
    r"(tokenizer|special_tokens_map|added_tokens|chat_template|vocab|merges)[^/]*\.(json|jinja|txt)"
    r"|[^/]*\.(model|spm|tiktoken)"
)
_GENERATION_CONFIG = re.compile(r"generation_config\.json")
_LORA_CONFIG = re.compile(re.escape(LORA_CONFIG))
_FILE_OF_SHARDS = re.compile(r".*[._](tp|rank)\d+[._-].*")
_log = logging.getLogger("paddle_ucx")


class Source:
    """A checkpoint, in any format. `config` is the file that the user has named, or its folder."""

    def __init__(self, path: PathLike, config: PathLike | None) -> None:
        self.path = storage.as_path(path)
        self._found = detect.find(self.path)
        inner = self._found if storage.is_folder(self._found) else self._found.parent
        if inner != self._found and _FILE_OF_SHARDS.fullmatch(self._found.name):
            raise CheckpointError(
                self.path,
                "it holds one rank's shards, and an export has whole tensors",
                "Name the checkpoint's folder. To read this file alone, use ucx.load",
            )
        self.folder = inner.absolute().parent if inner.name in FLEX_FOLDERS.values() else inner
        self._flex_parts: dict[Path, str] = {}
        self.names_config = config is not None
        self._config_path = None if config is None else _config_file(config)

    def tensors_of(self, part: str) -> dict[str, StoredTensor]:
        location = detect.locate(self._found, part)
        metadata = read_part(location)
        for warning in metadata.warnings:
            _log.warning("%s", warning)
        metadata.require_global(metadata.per_rank)  # a part is exported whole, or not at all
        if location.format == "flex":
            # A folder with one flex_checkpoint answers to the name of any part.
            if self._flex_parts.setdefault(location.folder, part) != part:
                raise CheckpointError(self.path, "it holds only one part", "Export it with one part=")
            metadata = flex.with_unified_keys(metadata)
        if not metadata.tensors:
            raise CheckpointError(self.path, f"its {part} has no tensors", "Export another part")
        return dict(metadata.tensors)

    def part_named(self) -> str:
        """A file or a flex_checkpoint's own folder says which part it is."""
        return detect.locate(self._found, "model").part

    def with_master_weights(self, streamer: Streamer) -> dict[str, StoredTensor]:
        masters = self.tensors_of("master_weights")
        if "model" not in detect.parts_at(self._found):
            return masters  # under skip_save_model_weight they are all that there is
        return master_weights.in_place_of(self.tensors_of("model"), masters, streamer)

    @cached_property
    def config(self) -> Config | None:
        paths = (
            [self._config_path] if self._config_path else [folder / configs.FILE_NAME for folder in self.near]
        )
        return next((Config.read(path) for path in paths if storage.exists(path)), None)

    @property
    def has_own_config(self) -> bool:
        return self.config is not None and self.config.path.parent == self.folder

    def require_config(self, purpose: str) -> Config:
        if self.config is None:
            raise CheckpointError(
                self.path,
                f"{purpose} needs the model's {configs.FILE_NAME}, and there is none in "
                f"{' or '.join(map(str, self.near))}",
                "Name one with config=, such as that of the model from which the training began",
            )
        return self.config

    @cached_property
    def _job(self) -> Mapping[str, object]:
        committed = manifest.read(self.folder)
        return (committed and committed.job) or {}

    @property
    def is_merged(self) -> bool:
        """Whether its adapter had been added to the base weights."""
        adapter = self._job.get("adapter")
        return isinstance(adapter, dict) and adapter.get("merged") is True

    @property
    def lacks_frozen_weights(self) -> bool:
        return bool(self._job.get("frozen"))

    def refuse_dropping_adapter(self, model_keys: Collection[str]) -> None:
        """For an export of the model without the part `peft_model`."""
        if self.is_merged or any(map(ADAPTER_KEY.search, model_keys)) or not storage.can_list(self.folder):
            return
        names = storage.names_in(self.folder)
        adapters = [name for name in names if filenames.role_of(name) == "adapter"]
        if not (adapters := adapters or [name for name in names if name.startswith("adapter_model.")]):
            return
        if not storage.is_folder(self._found):
            _log.warning("The adapter in %s is not a part of the export.", self.folder / adapters[0])
            return
        raise CheckpointError(
            self.path,
            f"it has an adapter in {some_of(adapters)}, which an export of the model would leave out",
            "Export the part 'peft_model' too, or merge the adapter and save the model again. "
            "For the base model alone, name its index or file",
        )

    def companions(self, has_model: bool, has_lora: bool) -> dict[str, Path]:
        """By name. The files of one kind all come from the first folder that has any."""
        folders = [self.folder, *([self._config_path.parent] if self._config_path else []), *self.near[1:]]
        listings = [(folder, storage.names_in(folder)) for folder in folders if storage.can_list(folder)]
        kinds = [_TOKENIZER, _GENERATION_CONFIG] if has_model else []
        files: dict[str, Path] = {}
        for kind in *kinds, *([_LORA_CONFIG] if has_lora else []):
            candidates = (
                {name: folder / name for name in filter(kind.fullmatch, names)} for folder, names in listings
            )
            files |= next(filter(None, candidates), {})
        return {name: path for name, path in files.items() if not storage.is_folder(path)}

    @property
    def near(self) -> list[Path]:
        """Its folder, and the trainer's output folder if it lies in one."""
        paths = self.path.absolute(), self.folder.absolute()
        step = next((path for path in paths if STEP_FOLDER.fullmatch(path.name)), None)
        return [self.folder, *([step.parent] if step else [])]


def describes_model(name: str) -> bool:
    """Whether a library reads a file of this name along with the weights."""
    return filenames.is_model_config(name) or any(
        kind.fullmatch(name) for kind in (_TOKENIZER, _GENERATION_CONFIG)
    )


def _config_file(config: PathLike) -> Path:
    if not storage.is_path(config):
        raise CheckpointError(
            "config", f"it is a {type(config).__name__}", "Name a config.json or its folder"
        )
    path = storage.as_path(config)
    file = path / configs.FILE_NAME if storage.is_folder(path) else path
    if not storage.exists(file):
        raise CheckpointError(file, "there is no such file", "Name a config.json or its folder")
    return file
