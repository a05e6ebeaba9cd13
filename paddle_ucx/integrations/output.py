"""Where a trainer's checkpoints are: its output folder, on one disk or many, and its remote."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path

from paddle_ucx import nodes, storage
from paddle_ucx._util import patching
from paddle_ucx.backend import ranks
from paddle_ucx.checkpoint import history, manifest
from paddle_ucx.distributed.coordinator import current_coordinator
from paddle_ucx.errors import CheckpointError, RankLostError, RngError, TrainerError, UnavailableError
from paddle_ucx.integrations import working_folder
from paddle_ucx.integrations.adapter import Trainer, TrainerAdapter
from paddle_ucx.integrations.library_files import LibraryFiles
from paddle_ucx.state import discovery, resume_steps
from paddle_ucx.state.checkpoint_reader import CheckpointReader
from paddle_ucx.state.discovery import Location
from paddle_ucx.state.remote import Remote
from paddle_ucx.storage import scratch
from paddle_ucx.storage.names import STEP_FOLDER
from paddle_ucx.storage.registry import is_local
from paddle_ucx.storage.transaction import owning_steps

_TASK = "train"
_KEY = "_ucx_destination"


class Destination:
    """What `attach` was told of a trainer's output. A URL in `output_dir` becomes a working folder."""

    def __init__(self, trainer: Trainer, remote: storage.PathLike | None) -> None:
        self._trainer = trainer
        self.trained_in: set[Path | None] = set()  # the remote folders of the calls of `train` that are over
        self.disks: nodes.Disks | None = None  # those of the last `train`
        # Set if other trainers share the remote. It gives the folder there for an output_dir.
        self.place: Callable[[Path, Path], Path] | None = None
        self.copies: dict[Path, Path] = {}  # by output_dir, its folder at the remote
        if remote is None and _KEY in vars(trainer):  # such as that of `paddle-ucx run --remote`
            remote, self.place = Destination.of(trainer).remote, Destination.of(trainer).place
        self.remote: Path | None = None if remote is None else storage.as_path(remote).absolute()
        self._base = self.output_dir().absolute()
        trainer.__dict__[_KEY] = self

    @staticmethod
    def of(trainer: Trainer) -> "Destination":
        destination: Destination = vars(trainer)[_KEY]
        return destination

    def output_dir(self) -> Path:
        """The local folder. A script may set the training arguments' at any time."""
        args = self._trainer.args
        folder = storage.as_path(args.output_dir)
        if self.remote and not is_local(scratch.origin_of(folder)):
            raise TrainerError(
                "remote", "output_dir is a URL too", "Name a local output_dir, or leave remote= out"
            )
        if not is_local(folder):
            working = working_folder.for_origin(folder.absolute())
            if ranks.rank() == 0:  # a job that only evaluates adds to the metrics too
                working.fetch_logs()
            patching.replace(args, **working.options(args))
        return storage.as_path(args.output_dir)

    def remote_of(self, folder: Path) -> Path | None:
        """Where `remote=` has the copy of a local folder, if anywhere."""
        if not self.remote:
            return None
        folder, output_dir = (scratch.origin_of(path.absolute()) for path in (folder, self.output_dir()))
        is_new = not any(map(output_dir.is_relative_to, self.copies))
        if is_new and self.place:
            self.copies[output_dir] = self.place(self.remote, output_dir)
        elif is_new:
            self.copies[self._base] = self.remote
            self.copies[output_dir] = self.remote / subfolder_for(output_dir, self._base)
        bases = filter(folder.is_relative_to, self.copies)
        base = max(bases, key=lambda base: len(base.parts), default=None)
        return base and self.copies[base] / folder.relative_to(base)


def subfolder_for(output_dir: Path, first: Path) -> Path:
    """Where a further output_dir's copies lie in the remote of the `first`: where their paths part."""
    own = output_dir.relative_to(os.path.commonpath([output_dir, first]))
    return own if own.parts or output_dir == first else Path(output_dir.name)


class Output:
    """The folders of one call of `train`. Making it is a collective call, and so are most methods.

    Attributes:
        folder: The local folder in which the library saves.
        working: Set if that only stands for a URL or a mount, and says nothing of what has been saved.
        remotes: Each copies a checkpoint on from the one before. A mount with `remote=` makes two.
        remote_folder: The folder of the last of them.
    """

    def __init__(self, trainer: Trainer, adapter: TrainerAdapter, cleanup: ExitStack) -> None:
        self._destination, self._args, coordinator = (
            Destination.of(trainer),
            trainer.args,
            current_coordinator(),
        )
        self._cleanup = cleanup
        folder = coordinator.run(_TASK, self._destination.output_dir)
        remote = self._destination.remote_of(folder)
        is_settled = working_folder.around(folder) or adapter.why_own_saves(self._args)
        self._is_mount = coordinator.run_on_rank0(
            _TASK, lambda: not is_settled and working_folder.is_needed(folder)
        )
        if self._is_mount:
            options = coordinator.run(
                _TASK, lambda: working_folder.for_origin(folder.absolute()).options(self._args)
            )
            cleanup.enter_context(patching.replaced(self._args, **options))
        self.folder = storage.as_path(self._args.output_dir)
        self.working = working_folder.around(self.folder)
        self._own = scratch.origin_of(self.folder)  # as the script knows it
        self.remote_folders = [self._own] * bool(self.working) + ([remote] if remote else [])
        self.remote_folder = remote or next(iter(self.remote_folders), None)
        self.remotes: list[Remote] = []
        self.has_two_places = remote is not None  # from which to resume
        self.disks = nodes.Disks(is_leader=coordinator.rank == 0)
        if not adapter.why_own_saves(self._args):
            self.disks = self._destination.disks = nodes.disks_of(self.folder)
        self.is_leader = self.disks.is_leader
        self._gathered: dict[Path, nodes.WorkingCopy] = {}
        self._gatherings = cleanup.enter_context(ExitStack())

    @property
    def remote(self) -> Remote | None:
        return self.remotes[-1] if self.remotes else None

    @contextmanager
    def owned(self) -> Iterator[None]:
        """Keep a second job from training in these folders, where their storage has locks."""
        args, coordinator = self._args, current_coordinator()

        def take() -> None:
            if getattr(args.save_strategy, "value", args.save_strategy) != "no":
                if self.is_leader:
                    ownership.enter_context(owning_steps(storage.real_path(self.folder)))
                for folder in () if coordinator.rank else self.remote_folders:
                    ownership.enter_context(owning_steps(storage.real_path(folder)))
                self.clear_working_folder()
            if self.working:
                self.working.note_output_dir(self.folder)
                ownership.enter_context(patching.replaced(self.working, is_training=True))
            if self.working and not coordinator.rank:
                self.working.fetch_logs()

        def release() -> None:
            if getattr(args.save_strategy, "value", args.save_strategy) != "no":
                self.clear_working_folder()
            ownership.close()

        with ExitStack() as ownership:
            coordinator.run(_TASK, take)
            for source, target in pairwise([self.folder, *self.remote_folders]):
                self.remotes.append(Remote(source, target, self.disks.leader if source == self.folder else 0))
            nodes.connect(self.disks)
            # We keep each file on two nodes. With this option, only one rank of each would write its weights.
            with patching.replaced(args, save_on_each_node=False):
                yield
            self.close_gathered()
            self._destination.trained_in.add(self.remote_folder)
            coordinator.barrier(_TASK)
            if working := self.working:
                coordinator.run(_TASK, lambda: working.sync() if args.local_process_index == 0 else None)
            # Any rank may start another job there as soon as it returns.
            coordinator.run(_TASK, release)

    def clear_working_folder(self, but: Path | None = None) -> None:
        """Not collective. A checkpoint there is either at the remote too, or of a save that never ended."""
        if self.working and self.is_leader and storage.exists(self.folder):
            for entry in history.entries(self.folder):
                is_kept = but is not None and entry.folder.name == but.name
                if not is_kept and working_folder.is_of_trainer(entry.folder):
                    storage.discard(entry.folder)

    def require_same_run(self, resumed: Path | None) -> None:
        """A script that looks only at its empty disk starts anew, and would save over its own run."""
        has_trained = self.remote_folder in self._destination.trained_in
        is_seen = self._is_mount and not self.has_two_places
        is_meant = self._args.overwrite_output_dir or has_trained or is_seen
        if self.remote and not (self.remote.was_empty or is_meant or (resumed and self.holds(resumed))):
            given = f"{resumed}, which is none of them" if resumed else "none to resume from"
            raise TrainerError(
                self.remote.folder,
                f"it holds checkpoints, and train was given {given}",
                "To continue, pass resume_from_checkpoint=True, or ucx.latest of that path. To start anew, "
                "use another path or set overwrite_output_dir",
            )

    def note_resume(self, location: Location | None) -> bool:
        """Returns whether it is a rollback at a remote."""
        rollbacks = [remote.note_resume(location) for remote in self.remotes] if location else []
        for further in self.remotes[1:]:
            further.precede(self.folder)
        return any(rollbacks)

    def holds(self, path: Path) -> bool:
        """Whether it lies in one of the folders. Not collective."""
        parent = storage.real_path(path.absolute().parent)
        return parent in map(storage.real_path, [self.folder, *self.remote_folders])

    def find_latest(self, weights_only: bool, checksums: bool = True) -> Location | None:
        if self.remote and self.has_two_places:
            return self.remote.find_latest(checksums=checksums, weights_only=weights_only)
        return discovery.find_latest(
            self.remote_folder or self.folder,
            current_coordinator(),
            checksums=checksums,
            weights_only=weights_only,
        )

    def siblings(self, path: Path) -> list[history.Entry]:
        """On rank 0, the checkpoints of the output folder or of the remote, if the path lies in either."""
        if self.is_on_nodes(path):
            return nodes.entries(self.disks, self.folder)

        def look() -> list[history.Entry]:
            is_there = current_coordinator().rank == 0 and self.holds(path) and storage.exists(path.parent)
            return history.entries(path.parent) if is_there else []

        return current_coordinator().run(_TASK, look)

    def is_on_nodes(self, path: Path) -> bool:
        """Whether it lies in an output folder that the ranks do not share."""
        return not self.disks.is_shared and current_coordinator().all(_TASK, self.is_in_folder(path))

    def is_in_folder(self, path: Path) -> bool:
        """Not collective."""
        return storage.real_path(path.absolute().parent) == storage.real_path(self.folder)

    def locate(self, path: storage.PathLike) -> Path:
        """A checkpoint of the output folder is the remote's, if the disks lack it or have an older save."""
        coordinator, remote = current_coordinator(), self.remote
        named = coordinator.run(_TASK, lambda: scratch.origin_of(storage.as_path(path)))
        if remote is None or not self.has_two_places:
            return named
        is_own = storage.real_path(named.absolute().parent) == storage.real_path(self._own)
        if not coordinator.all(_TASK, is_own and bool(STEP_FOLDER.fullmatch(named.name))):
            return named
        local = self._complete(named)
        is_remote = coordinator.run_on_rank0(_TASK, lambda: remote.supersedes(named.name, local))
        return remote.folder / named.name if is_remote else named

    def gather(self, path: Path, weights_only: bool) -> Location | None:
        """A copy on each node, with checked files. None unless the checkpoint lies on the nodes' disks."""
        if path not in self._gathered:
            needed = partial(discovery.needed_files, weights_only=weights_only)
            if (copy := self._gatherings.enter_context(nodes.gathered(path, needed))) is None:
                return None
            self._gathered[path] = copy
        folder = self._gathered[path].folder
        listed = current_coordinator().run(_TASK, lambda: manifest.read_or_empty(folder))
        return Location(path, folder, listed, frozenset(listed.files))

    def close_gathered(self) -> None:
        """Before a save, which may replace their files and needs their room."""
        self._gathered.clear()
        self._gatherings.close()

    def find(self, path: storage.PathLike, weights_only: bool) -> Location:
        named = self.locate(path)
        return self.gather(named, weights_only) or resume_steps.find(named)

    def library_files(self, location: Location, checkpoint: CheckpointReader) -> LibraryFiles:
        return LibraryFiles(checkpoint, location.path.name, self._gathered.get(location.path), self._cleanup)

    def _complete(self, path: Path) -> Location | None:
        """On rank 0, a checkpoint of the output folder whose weights are all there."""

        def look() -> Location | None:
            is_there = current_coordinator().rank == 0 and storage.exists(path)
            return discovery.require_complete(path, weights_only=True) if is_there else None

        try:
            if self.disks.is_shared or self.working:
                return current_coordinator().run(_TASK, look)
            held = nodes.locate(self.disks, path, partial(discovery.needed_files, weights_only=True), False)
            return Location(path, path, held.manifest) if held else None
        except manifest.OnOtherNodesError:
            return None
        except (RankLostError, UnavailableError):
            raise
        except (CheckpointError, RngError):
            return None
