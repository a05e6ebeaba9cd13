"""What `compare` tells a side's recorders, and where that side's files are."""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass

OLD, NEW = "old", "new"


@dataclass(frozen=True)
class Settings:
    """The settings of one run of the job."""

    side: str
    folder: str  # of the whole comparison
    temporary: str  # the job's TMPDIR
    script: str
    arguments: list[str]
    ranks: int
    spare_port: int  # on loopback
    steps: int
    # By rank. After this many steps the new run has nothing left to be compared with.
    most_steps: list[int] | None
    stand_ins: bool
    keep_dropout: bool
    keep_trained_weights: bool
    writable: list[str]

    def path(self, *names: str) -> str:
        return os.path.join(self.folder, self.side, *names)

    def record_path(self, rank: int, side: str | None = None) -> str:
        return os.path.join(self.folder, side or self.side, f"record.{rank}.jsonl")

    def end_path(self, rank: int) -> str:
        """A file that exists once the rank's record is complete."""
        return self.path(f"ended.{rank}")

    @property
    def lock_path(self) -> str:
        """A file that `compare` keeps locked for as long as the ranks may live."""
        return self.path("running.lock")

    @property
    def ranks_lock_path(self) -> str:
        """A file that is locked until the ranks and their workers are gone."""
        return self.path("ranks.lock")

    @property
    def files_folder(self) -> str:
        """Where the job's writes go."""
        return self.path("files")

    @property
    def weights_folder(self) -> str:
        return os.path.join(self.folder, "weights")

    def save(self) -> str:
        with open(path := self.path("settings.json"), "w") as file:
            json.dump(asdict(self), file)
        return path

    @classmethod
    def load(cls, path: str) -> Settings:
        with open(path) as file:
            return cls(**json.load(file))
