"""The JSON files that this package writes: each has a format name, a version and a checksum."""

import json
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from paddle_ucx._util import jsontext
from paddle_ucx.errors import CheckpointError, ExplainedError, RngUnavailableError, UnavailableError
from paddle_ucx.storage import operations
from paddle_ucx.storage.failures import StoreError, is_damage, retried
from paddle_ucx.storage.registry import storage_for


class RecordFormat(NamedTuple):
    """One kind of JSON file, with the error class in which its failures are reported."""

    name: str
    version: int
    max_bytes: int
    error: type[ExplainedError]
    if_damaged: str  # the remedy

    def encode(self, path: Path, state: Mapping[str, object]) -> bytes:
        checksum = jsontext.checksum(state)
        text = json.dumps({"format": self.name, "version": self.version, "sha256": checksum, "state": state})
        if len(text) > self.max_bytes:
            raise self.error(
                path, f"the state is above the limit of {self.max_bytes:,} bytes", "Save less in it"
            )
        return text.encode()

    def write(self, path: Path, state: Mapping[str, object]) -> None:
        content = self.encode(path, state)
        try:
            operations.make_folder(path.parent)
            operations.put(path, content)
        except StoreError as error:
            raise self._unavailable(path, error.cause, error.remedy) from None
        except OSError as error:
            raise self.error(
                path, f"writing failed ({error.strerror})", "Check the folder and its free space"
            ) from None

    def read(self, path: Path) -> dict[str, Any]:
        content = self.read_bytes(path, self.max_bytes)
        try:
            document = jsontext.parse_file(content, infinite=True)
            if document["format"] != self.name:
                raise ValueError("is of another format")
            if document["version"] > self.version:
                raise self._unavailable(
                    path, f"it has format version {document['version']}", "Upgrade paddle-ucx"
                )
            if document["version"] < 1 or document["sha256"] != jsontext.checksum(document["state"]):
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
            status = retried(partial(storage_for(path).status, path))
            if status.size > limit or status.kind != "file":
                raise self.error(
                    path, f"it is damaged: not a file of at most {limit:,} bytes", self.if_damaged
                )
            return retried(partial(operations.read_once, path))
        except StoreError as error:
            raise self._unavailable(path, error.cause, error.remedy) from None
        except OSError as error:
            cause = f"reading failed ({error.strerror})"
            if is_damage(error):
                raise self.error(path, cause, self.if_damaged) from None
            raise self._unavailable(path, cause, "Check this user's access to it, and the storage") from None

    def _unavailable(self, path: Path, cause: str, remedy: str) -> ExplainedError:
        """For a failure that shows no damage, so that `latest` does not skip the checkpoint."""
        kind = UnavailableError if self.error is CheckpointError else RngUnavailableError
        return kind(path, cause, remedy)
