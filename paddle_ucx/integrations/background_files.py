"""The files of tensors in a trainer's background save: the library lays them out, and our writer writes them.

The library still merges shards, names the files and writes the indexes. Where it would write tensors they go
into a snapshot, and the files get the bytes that it would have given them.
"""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from paddle_ucx import storage
from paddle_ucx._util import patching
from paddle_ucx.backend import places, tensors
from paddle_ucx.backend.tensors import Memory
from paddle_ucx.checkpoint.io import finite, stream_writer
from paddle_ucx.checkpoint.io.checksums import Checksums
from paddle_ucx.checkpoint.io.pickle_writer import TensorPickle, holds_tensors
from paddle_ucx.checkpoint.io.snapshot import Snapshot
from paddle_ucx.checkpoint.io.staging import Staging, identity
from paddle_ucx.checkpoint.io.stream_writer import FileStream, TensorStream
from paddle_ucx.checkpoint.io.threads import streaming_threads
from paddle_ucx.errors import CheckpointError
from paddle_ucx.integrations.adapter import Trainer, TrainerAdapter
from paddle_ucx.integrations.hook_points import bind_arguments
from paddle_ucx.state import shards, stability, state_dict
from paddle_ucx.storage.base import Buffer

_DONE_MARKS = ".model_done", ".checkpoint_done"


class _File(NamedTuple):
    """A file whose tensors are in the snapshot."""

    identities: list[object]  # of the tensors
    content: Iterable[Buffer]
    trained: list[Memory]  # the copies that should be finite


class BackgroundFiles:
    """This rank's files in one save. One that it cannot take, or has no room for, is left to the library."""

    def __init__(self, trainer: Trainer, adapter: TrainerAdapter, folder: Path, snapshot: Snapshot) -> None:
        self.lacks_room = False
        self._trainer, self._adapter, self._folder, self._snapshot = trainer, adapter, folder, snapshot
        self._files: dict[str, _File] = {}
        self._marks: list[Callable[[], object]] = []  # they write the files that tell others a save is done
        self._paddle = adapter.module("trainer.trainer").paddle
        self._is_stable = stability.of_job(trainer.model.parameters(), trainer.optimizer)
        frozen = (weight for weight in state_dict.all_weights(trainer.model).values() if weight.stop_gradient)
        self._frozen = {memory.address for memory in map(tensors.memory_with_values, frozen) if memory}

    @property
    def names(self) -> list[str]:
        return list(self._files)

    @contextmanager
    def taken(self) -> Iterator[None]:
        """Within the block, the library's writers give their tensors to us."""
        single = self._adapter.module("trainer.unified_checkpoint.load_save_single_card")
        with ExitStack() as stack:
            stack.enter_context(patching.wrapped(self._paddle, save=self._take_pickle))
            stack.enter_context(patching.wrapped(single, save_file_sync=self._take_safetensors))
            if handler := getattr(self._trainer, "unified_checkpoint_handler", None):
                writer = handler.async_handler
                stack.enter_context(patching.wrapped(writer, _file_save_async_or_sync=self._take_safetensors))
            if saver := getattr(self._trainer, "_async_optimizer_saver", None):
                stack.enter_context(patching.wrapped(saver, run=self._take_optimizer))
            yield

    def write(self, names: Collection[str]) -> dict[str, Checksums]:
        """On the save's thread, once the snapshot is complete."""
        for name in names:
            storage.delete(self._folder / name)  # a callback's, which the library would overwrite too
        threads, contents = streaming_threads(None), {name: self._files[name].content for name in names}
        return stream_writer.write_buffers(self._folder, contents, threads, 2 * threads)

    def write_marks(self) -> None:
        for write in self._marks:
            write()

    def are_finite(self) -> bool:
        return finite.are_finite(memory for file in self._files.values() for memory in file.trained)

    def _take_pickle(self, upstream: Callable[..., object], *arguments: Any, **named: Any) -> object:
        if len(arguments) == 2 and not any(named.values()) and (name := self._name_of(arguments[1])):
            if name in _DONE_MARKS:
                self._marks.append(partial(upstream, *arguments))
                return None
            if self._has_taken_pickle(arguments[0], name):
                return None
        return upstream(*arguments, **named)

    def _take_optimizer(self, upstream: Callable[..., object], *arguments: Any, **named: Any) -> object:
        state, path, signal_path, *_ = bind_arguments(upstream, arguments, named).values()
        if (name := self._name_of(path)) and self._has_taken_pickle(state, name):
            self._marks.append(partial(storage.put, Path(signal_path), b"1"))
            return None
        return upstream(*arguments, **named)

    def _has_taken_pickle(self, state: object, name: str) -> bool:
        # Paddle converts an NPU's tensors from their own layouts as it pickles them.
        if (
            isinstance(state, Mapping)
            and holds_tensors(state)
            and places.kind_of(places.current_device()) != "npu"
        ):
            with suppress(ValueError):
                file = TensorPickle(state)
                return self._has_taken(
                    name, file.memories, lambda copies: file.buffers(copies, Staging().read)
                )
        self._files.pop(name, None)
        return False

    def _take_safetensors(self, upstream: Callable[..., object], *arguments: Any, **named: Any) -> object:
        call = bind_arguments(upstream, arguments, named)
        state, name = call["state_dict"], self._name_of(call["path"])
        is_quantized = call.get("ckpt_quant_stage", "O0") != "O0"
        if name and state and not is_quantized:
            with suppress(CheckpointError, AttributeError):  # a value is no plain tensor or array
                memories = {key: shards.memory_of(key, value) for key, value in state.items()}
                codes = [self._adapter.stored_dtype(state[key], memories[key].dtype) for key in memories]
                metadata = {"format": "pt" if call.get("save_to_hf") else "np"}
                content = partial(_safetensors, name, list(memories), codes, metadata)
                if all(codes) and self._has_taken(name, list(memories.values()), content):
                    if not call.get("is_sync", True):
                        self._mark_as_async_writer(call)
                    return None
        return upstream(*arguments, **named)

    def _mark_as_async_writer(self, call: Mapping[str, Any]) -> None:
        rank, kind = (
            self._trainer.unified_checkpoint_handler.async_handler.global_rank,
            call["state_dict_type"],
        )
        if (
            kind == "master_weight"
            and "skip_save_model_weight" in self._trainer.args.unified_checkpoint_config
        ):
            kind = "model_weight"
        path = os.path.join(call["signal_path"], f".{kind}.done.{rank}")
        self._marks.append(lambda: self._paddle.save(rank, path))

    def _has_taken(
        self, name: str, memories: list[Memory], content: Callable[[list[Memory]], Iterable[Buffer]]
    ) -> bool:
        identities = list(map(identity, memories))
        if name in self._files and self._files[name].identities == identities:
            return True  # PaddleFormers saves the weights of a flex_checkpoint twice
        self._files.pop(name, None)
        if self.lacks_room or (copies := self._snapshot.add(memories, self._is_stable)) is None:
            self.lacks_room = True
            return False
        storage.make_folder((self._folder / name).parent)
        pairs = zip(memories, copies, strict=True)
        trained = [copy for memory, copy in pairs if memory.address not in self._frozen]
        self._files[name] = _File(identities, content(copies), trained)
        return True

    def _name_of(self, path: object) -> str | None:
        """Within the checkpoint's folder."""
        if not isinstance(path, str | os.PathLike):
            return None
        real = storage.real_path(os.fspath(path))
        return real.relative_to(self._folder).as_posix() if real.is_relative_to(self._folder) else None


def _safetensors(
    name: str, keys: list[str], codes: list[Any], metadata: Mapping[str, str], copies: list[Memory]
) -> Iterable[Buffer]:
    streams = {
        key: TensorStream(code, copy.shape, partial(Staging().read, copy))
        for key, code, copy in zip(keys, codes, copies, strict=True)
    }
    return stream_writer.bytes_of(name, FileStream(streams, metadata))
