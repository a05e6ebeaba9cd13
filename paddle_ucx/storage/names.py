"""The names that the commit protocol uses in and beside a checkpoint's folder."""

import re
import secrets
from pathlib import Path

MANIFEST = "ucx_manifest.json"
# Lies in a folder from before its first file until after its manifest.
UNFINISHED = "ucx_unfinished"
# Within a folder that stays in use, a committed model whose files are being linked into place.
NEW_MODEL = ".ucx-model"
# Within a save's own subfolder: delete that folder, unless the manifest above it names it.
UNCOMMITTED = ".ucx-uncommitted"

# In an object store, lies beside a file while that is being uploaded in parts. The file's name follows.
UPLOAD_PREFIX = ".ucx-upload."

STEP_FOLDER = re.compile(r"checkpoint-([0-9]+)")
SAVE_ID = re.compile(r"[0-9a-f]{16}")

# Hidden names beside a checkpoint end with the checkpoint's name.
LOCK_PREFIX = ".ucx-lock."
PREVIOUS_PREFIX = ".ucx-previous."
PREPARED_PREFIX = ".ucx-prepared."  # then a save's id and a dot
SCRATCH = re.compile(r"\.ucx-scratch\.[0-9a-f]{8}\.(.*)", re.DOTALL)


def previous_of(folder: Path) -> Path:
    """Where a checkpoint waits while it is being replaced."""
    return folder.parent / (PREVIOUS_PREFIX + folder.name)


def begun_mark_of(folder: Path) -> Path:
    """Lies beside a folder that a save makes under its final name, and tells why that may be empty."""
    return folder.parent / f".ucx-scratch.00000000.{folder.name}"


def scratch_for(folder: Path) -> Path:
    """A new hidden name beside the folder, which no reader looks at."""
    name = match[1] if (match := SCRATCH.fullmatch(folder.name)) else folder.name
    return folder.parent / f".ucx-scratch.{secrets.token_hex(4)}.{name.removeprefix(PREVIOUS_PREFIX)}"
