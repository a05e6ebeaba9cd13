"""Holds the table of patches against what a build really replaces."""

from collections import Counter

from legacy_migration.runtime import captured_tensors, faulty_operators, local_batch
from paddle_ucx._util import patching
from paddle_ucx.backend.patches import PATCHES
from tests.launching import runs_on
from tests.legacy_migration.runtime.launches import TWO_RANKS
from tests.legacy_migration.runtime.old_models import float16, mlp_engine, points


@runs_on(TWO_RANKS)
def test_a_build_makes_and_undoes_the_listed_patches(monkeypatch):
    engine, changes, replace = mlp_engine(amp=float16(level="o1")), Counter(), patching.replace

    def counted(owner, **attributes):
        changes.update(attributes.keys())
        replace(owner, **attributes)

    monkeypatch.setattr(patching, "replace", counted)
    engine.dataloader(points(8), 4, mode="train")
    listed = [patch for patch in PATCHES if patch.duration == "while an Engine builds a program"]
    unlisted = {
        *captured_tensors._BINARY,
        *local_batch._ELEMENTWISE,
        *local_batch._METHODS,
    }  # the table names them in words
    unlisted |= set(faulty_operators._INTERPOLATIONS)
    permanent = {name for patch in PATCHES if patch not in listed for name in patch.attributes.split()}
    undone = {name for name, count in changes.items() if count % 2 == 0}
    expected = {name for patch in listed for name in patch.attributes.split()} | unlisted
    assert undone - permanent <= expected
    assert expected - undone == {"all_used_ops", "_interp"}  # only for a send, and only the end of names
    assert changes.keys() - undone <= permanent
