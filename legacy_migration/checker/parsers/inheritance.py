"""PaddleFleetX's `_base_`: a config names the one that it changes."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from legacy_migration.checker.parsers.documents import Config, Document
from legacy_migration.checker.parsers.parsed import ParsedFile
from legacy_migration.checker.parsers.text import SourceError, real_path

MAX_BASES = 50

Load = Callable[[Path], ParsedFile]


def config_of(document: Document, load: Load) -> Config:
    """The document with as many of its bases as can be read."""
    config = Config([document])
    try:
        _add_bases(config, [document], load)
    except SourceError as failure:
        # A command's config may be made at run time, and otherwise is checked by itself.
        if not document.is_command:
            config.failure = SourceError(str(failure), document.root.fields["_base_"].start)
    return config


def _add_bases(config: Config, chain: list[Document], load: Load) -> None:
    document = chain[-1]
    if not (entry := document.root.fields.get("_base_")):
        return
    names = [item.value.text for item in entry.value.entries] if entry.value.entries else [entry.value.text]
    for name in filter(None, reversed(names)):
        path = _located(name, document)
        if real_path(path) in [real_path(heir.source.path) for heir in chain]:
            circle = " -> ".join([*(heir.source.path.name for heir in chain), path.name])
            raise SourceError(f"its _base_ leads in a circle ({circle})")
        base = load(path)
        if base.failure:
            # A URL may hold a password or a token.
            shown = path if re.fullmatch(r"[\w./ -]+\.(ya?ml|jsonc?)", name) else "what its _base_ names"
            raise SourceError(f"it inherits from {shown}, and {base.failure}")
        if base.documents and base.documents[0] not in config.layers:
            if len(config.layers) > MAX_BASES:
                raise SourceError(f"it has more than {MAX_BASES} bases")
            config.layers.append(base.documents[0])
            _add_bases(config, [*chain, base.documents[0]], load)


def _located(name: str, document: Document) -> Path:
    """Find a base. A command's may lie in any folder above it, since a script may start there."""
    if "\0" in name:
        raise SourceError("its _base_ is no path")
    path = document.source.path
    folders = Path(os.path.abspath(path)).parents if document.is_command else ()
    base = next((folder / name for folder in folders if os.path.isfile(folder / name)), path.parent / name)
    short = os.path.normpath(base)
    return Path(short) if os.path.realpath(short) == os.path.realpath(base) else base
