"""Holds the table of patches against the source."""

import ast
import re
from functools import cache

import pytest

from paddle_ucx.backend.patches import PATCHES
from tests.processes import ROOT

# The trainers' patches have a table of their own, and the plumbing and the checker know nothing of Paddle.
# The recorder's hooks exist only in the processes that `compare` starts.
ELSEWHERE = (
    "paddle_ucx.integrations",
    "paddle_ucx._util",
    "legacy_migration.checker",
    "legacy_migration.compare.recorder",
)
TOOLS = "replace", "replaced", "wrap", "wrapped"
COMPUTED = "a computed name"


@cache
def sources():
    paths = [
        path for package in ("paddle_ucx", "legacy_migration") for path in (ROOT / package).rglob("*.py")
    ]
    named = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in paths}
    return {name: path.read_text() for name, path in named.items() if not name.startswith(ELSEWHERE)}


def imported(tree):
    """The full name behind each name that the module imports."""
    names = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names |= {alias.asname or alias.name.partition(".")[0]: alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            names |= {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}
    return names


def patched_attributes(source):
    """What it sets through `patching`, in `vars`, on something of Paddle's, as a flag or as a class."""
    tree = ast.parse(source)
    names = imported(tree)

    def full_name(node):
        if isinstance(node, ast.Attribute):
            return f"{full_name(node.value)}.{node.attr}"
        return names.get(getattr(node, "id", None), "")

    def is_paddles(node):
        return full_name(node).partition(".")[0] == "paddle"

    attributes = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Call):
            module, _, function = full_name(node.func).rpartition(".")
            assert not module.startswith("unittest.mock")
            if module == "paddle_ucx._util.patching" and function in TOOLS:
                attributes |= {keyword.arg or COMPUTED for keyword in node.keywords}
            elif (module == "paddle_ucx._util.patching" and function == "around") or (
                getattr(node.func, "id", None) == "setattr" and is_paddles(node.args[0])
            ):
                attributes.add(COMPUTED)
            elif is_paddles(node.func) and function in ("set_flags", "flag_guard"):
                attributes |= set(re.findall(r"FLAGS_\w+", ast.unparse(node)))
        elif isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
            if ast.unparse(node.value).startswith("vars(") and isinstance(node.slice, ast.Constant):
                attributes.add(node.slice.value)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            attributes |= {node.attr} if is_paddles(node.value) or node.attr == "__class__" else set()
    return attributes


def test_the_scan_finds_each_way_to_patch():
    source = """
import paddle.nn
from paddle.distributed import fleet as renamed
from paddle_ucx._util import patching
from paddle_ucx._util.patching import wrap
patching.replaced(layer, first=1)
wrap(layer, second=2)
paddle.nn.Layer.third = renamed.fourth = layer.not_a_patch = loader.__class__ = 3
vars(layer)["fifth"] = 4
setattr(renamed, name, 5)
paddle.set_flags({"FLAGS_sixth": 6})
"""
    assert patched_attributes(source) == {
        "first",
        "second",
        "third",
        "fourth",
        "fifth",
        "FLAGS_sixth",
        "__class__",
        COMPUTED,
    }


def test_every_module_that_patches_is_in_the_table():
    patching = {name for name, source in sources().items() if patched_attributes(source)}
    assert patching == {patch.module for patch in PATCHES}


@pytest.mark.parametrize("module", sorted({patch.module for patch in PATCHES}))
def test_the_table_lists_what_a_module_patches(module):
    source = sources()[module]
    listed = {name for patch in PATCHES if patch.module == module for name in patch.attributes.split()}
    patched = patched_attributes(source)
    assert patched - {COMPUTED} <= listed
    # A computed name cannot be followed, but the module must at least spell it.
    computed = listed - patched
    assert bool(computed) == (COMPUTED in patched)
    assert [name for name in computed if name not in source] == []
