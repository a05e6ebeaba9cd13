"""The JSON files that this package writes: each has a format name, a version and a checksum."""

import json
import stat
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

from paddle_ucx import disk, jsontext
from paddle_ucx.errors import CheckpointError, ExplainedError, RngUnavailableError, UnavailableError


class RecordFormat(NamedTuple):
    name: str
    version: int
    max_bytes: int
    error: type[ExplainedError]
    if_damaged: str  # the remedy

    def write(self, path: Path, state: dict[str, Any]) -> None:
        document = {"format": self.name, "version": self.version, "sha256": checksum(state), "state": state}
        text = json.dumps(document)
        if len(text) > self.max_bytes:
            raise self.error(
                path, f"the state is above the limit of {self.max_bytes:,} bytes", "Save less in it"
            )
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            disk.replace(path, text.encode())
        except OSError as error:
            raise self.error(
                path, f"writing failed ({error.strerror})", "Check the folder and its free space"
            ) from None

    def read(self, path: Path) -> dict[str, Any]:
        content = self.read_bytes(path, self.max_bytes)
        try:
            document = jsontext.parse_object(jsontext.as_utf8(content), infinite=True)
            if document["format"] != self.name:
                raise ValueError("is of another format")
            if document["version"] > self.version:
                raise self._unavailable(
                    path, f"it has format version {document['version']}", "Upgrade paddle-ucx"
                )
            if document["version"] != self.version or document["sha256"] != checksum(document["state"]):
                raise ValueError("does not match its checksum")
            return dict(document["state"])
        except (KeyError, TypeError):
            raise self.malformed(path) from None
        except ValueError as error:
            raise self.error(path, f"it is damaged: the file {error}", self.if_damaged) from None

    def malformed(self, path: Path) -> ExplainedError:
        return self.error(path, "it is damaged: a field is missing or malformed", self.if_damaged)

    def read_bytes(self, path: Path, limit: int) -> bytes:
        try:
            status = disk.retried(path.stat)
            if status.st_size > limit or not stat.S_ISREG(status.st_mode):
                raise self.error(
                    path, f"it is damaged: not a file of at most {limit:,} bytes", self.if_damaged
                )
            return disk.retried(path.read_bytes)
        except OSError as error:
            cause = f"reading failed ({error.strerror})"
            if disk.is_damage(error):
                raise self.error(path, cause, self.if_damaged) from None
            raise self._unavailable(path, cause, "Check this user's access to it, and the storage") from None

    def _unavailable(self, path: Path, cause: str, remedy: str) -> ExplainedError:
        """For what is not damage, which `latest` must not skip."""
        return (UnavailableError if self.error is CheckpointError else RngUnavailableError)(
            path, cause, remedy
        )


def checksum(values: Any) -> str:
    """Of the values, not of the text, which an editor may lay out again."""
    return sha256(json.dumps(values, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
