import ast
import inspect
import re
from functools import reduce
from importlib import import_module
from types import ModuleType

import pytest

import paddle_ucx
from tests.processes import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)


def signature_text(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters]))


def test_the_api_page_has_each_public_name_as_it_is():
    _, *sections = (ROOT / "docs" / "api.md").read_text().split("\n## ")
    assert len(sections) == 5
    for section in sections:
        module = import_module(section.partition("\n")[0])
        listed = dict(re.findall(r"^\| `(\w+)(.*?)` \|", section, re.MULTILINE))
        assert listed.keys() == {
            name for name in module.__all__ if not isinstance(getattr(module, name), ModuleType)
        }
        for name, signature in listed.items():
            assert signature in ("", signature and signature_text(getattr(module, name))), name


@each_page
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
        anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
        assert anchor in ("", *anchors), name


@each_page
def test_the_files_that_it_names_exist(page):
    paths = re.findall(r"`((?:tests|paddle_ucx|legacy_migration)/[\w./]*)`", page.read_text())
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_calls_in_the_pages_fit_our_functions():
    blocks = [
        block for page in PAGES for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    ]
    nodes = [node for block in blocks for node in ast.walk(ast.parse(block.replace("*, ", "")))]
    calls = [
        node for node in nodes if isinstance(node, ast.Call) and ast.unparse(node.func).startswith("ucx.")
    ]
    assert len(calls) > 20
    for call in calls:
        function = reduce(getattr, ast.unparse(call.func).split(".")[1:], paddle_ucx)
        inspect.signature(function).bind(
            *call.args, **{keyword.arg: keyword.value for keyword in call.keywords}
        )
