"""PaddleFleetX's `_base_`: a config names the one that it changes."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from legacy_migration.sources.documents import Config, Document
from legacy_migration.sources.parsed import Parsed
from legacy_migration.sources.text import Unparsed

MAX_BASES = 50

Load = Callable[[Path], Parsed]


def config_of(document: Document, load: Load) -> tuple[Config, Unparsed | None]:
    """As much of it as can be read, and what kept the rest away."""
    config = Config([document])
    try:
        _add_bases(config, [document], load)
    except Unparsed as failure:
        failure.offset = document.root.fields["_base_"].start
        # A command's config may well be made at run time, and otherwise speaks for itself.
        return config, None if document.is_command else failure
    return config, None


def _add_bases(config: Config, chain: list[Document], load: Load) -> None:
    document = chain[-1]
    if not (entry := document.root.fields.get("_base_")):
        return
    names = [one.value.text for one in entry.value.entries] if entry.value.entries else [entry.value.text]
    for name in filter(None, reversed(names)):
        path = _located(name, document)
        paths = [os.path.realpath(one.source.path) for one in chain]
        if os.path.realpath(path) in paths:
            circle = " -> ".join([*(one.source.path.name for one in chain), path.name])
            raise Unparsed(f"its _base_ leads in a circle ({circle})")
        base = load(path)
        if base.failure:
            # A URL may hold a password or a token.
            shown = path if re.fullmatch(r"[\w./ -]+\.(ya?ml|jsonc?)", name) else "what its _base_ names"
            raise Unparsed(f"it inherits from {shown}, and {base.failure}")
        if base.documents and base.documents[0] not in config.layers:
            if len(config.layers) > MAX_BASES:
                raise Unparsed(f"it has more than {MAX_BASES} bases")
            config.layers.append(base.documents[0])
            _add_bases(config, [*chain, base.documents[0]], load)


def _located(name: str, document: Document) -> Path:
    """A script may be started from any folder above it."""
    if "\0" in name:
        raise Unparsed("its _base_ is no path")
    path = document.source.path
    folders = Path(os.path.abspath(path)).parents if document.is_command else ()
    found = next((one / name for one in folders if os.path.isfile(one / name)), path.parent / name)
    short = os.path.normpath(found)
    return Path(short) if os.path.realpath(short) == os.path.realpath(found) else found
