"""The prefilter changes no finding. `assert_marks` also asserts that for every sample."""

import ast
import re
from pathlib import Path

import pytest

from legacy_migration import api_changes
from legacy_migration.checker.rules import matches_prefilter
from tests.legacy_migration.checker.marks import tidy

SPELLINGS = {
    "alias.py": "from paddle.jit import api as a\n@a.not_to_static\ndef f(): pass",
    "libpaddle.py": "from paddle.base import libpaddle as c\nc.get_spmd_rule",
    "fleet.py": "from paddle.distributed.fleet import auto as a\na.static.topology",
    "dashes.sh": "python train.py --pipeline-schedule-mode stream",
    "option.sh": "python paddle_job.py --use-new-executor",
    "attached.sh": "python train.py -oEngine.max_steps=5",
    "escaped.json": r'{"script": "cd x\n@INERT=0 python train.py"}',
    "slurm.sh": "#!/bin/bash\n#SBATCH --export=@INERT=0\npython train.py",
    "string.py": 'import paddle\nf"""\n# {paddle.fluid}\n"""',
    "instance.py": "import paddle\ndef f(c: paddle.inference.Config):\n    c.enable_lite_engine()",
    "inherited.py": "from paddle import amp\nclass S(amp.GradScaler):\n def f(self): self._cache_founf_inf",
    "own name.py": "import paddle\nuniform = paddle.uniform\nuniform([2])",
}
# Ways from a module, its parent and its name to a variable.
MODULES = [
    "import {module} as m",
    "import os, {module} as m",
    "from {parent} import (  # a comment, with a bracket)\n    {last} as m,\n)",
    "from {parent} \\\n    import {last} as m",
    "if True: import paddle; m = {module}",
    "try: from {parent} import {last} as m\nexcept KeyError: pass",
    "from {parent} import *\nm = {last}",
    "import paddle\nm = (  # a comment\n    {module}\n)",
    "import paddle\nm = ({parent}  # a comment\n    .{last})",
    "import paddle\nm = {parent} . {last}",
    "import paddle\nm = other if test else {module}",
    "import paddle\nm = ({module}\n    if test else other)",
    "import paddle\nm: object = {module}",
    "import paddle\n(m := {module})",
    "import paddle\nwith other, {module} as m: pass",
    "import paddle\nm = getattr({parent}, '{last}')",
    "import paddle\nm = getattr(\n    {parent},\n    '{last}',\n)",
    "import importlib\nm = importlib.import_module('{module}')",
]
USES = {
    "paddle.jit.api": ["m.not_to_static", "getattr(m, 'not_to_static')", "(m\n    .not_to_static)"],
    "paddle.static.nn": ["m.conv2d(x, 8, 3)", "f = m.conv2d\nf(x, 8, 3)"],
    "paddle.nn": [
        "m.Dropout(0.5, 1)",
        "m.Dropout \\\n    (0.5,  # it's p=1)\n    axis)",
        "m.Dropout(f(a=')'), [1, 2])",
        "m.Dropout(lambda a=1: a, 1)",
        "m.Dropout(a == b, '''\n)''')",
        "D = E = m.Dropout\nD(0.5, 1)",
        "self.kind = m.Dropout\nkind = self.kind\nkind(0.5, 1)",
        "D = getattr(m, 'Dropout')\nD(0.5, 1)",
        "class D(m.Dropout, Other):\n    def __init__(self): super().__init__(0.5, 1)",
    ],
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_an_unusual_spelling_is_found(repo, name):
    assert repo.write({name: SPELLINGS[name]}).findings()
    assert repo.findings() == repo.findings_without_prefilter()


@pytest.mark.parametrize("module", USES)
def test_each_way_to_a_module_leads_to_each_use(repo, module):
    parent, _, last = module.rpartition(".")
    ways = [way.format(module=module, parent=parent, last=last) for way in MODULES]
    jobs = [f"{way}\n{use}\n".encode() for way in ways for use in USES[module]]
    findings = repo.write({f"{number}.py": job for number, job in enumerate(jobs)}).findings()
    reported = {finding["path"] for finding in findings if finding["rule"] != "unchecked-file"}
    assert [job for number, job in enumerate(jobs) if f"{number}.py" not in reported] == []
    assert findings == repo.findings_without_prefilter()


def test_every_removed_name_passes_when_no_two_of_its_parts_are_adjacent():
    for owner, entry in api_changes.table("names").items():
        for name in entry.get("removed", ())[:3] if "'" not in owner else ():
            parts = [*owner.split(".")[1:], name]
            steps = "".join(f"x{number + 1} = x{number} . {part}\n" for number, part in enumerate(parts))
            assert matches_prefilter(f"import paddle as x0\n{steps}"), (owner, name)


def test_no_text_in_the_checkers_tests_gives_other_findings_without_the_prefilter(repo):
    trees = (ast.parse(path.read_bytes()) for path in sorted(Path(__file__).parent.glob("test_*.py")))
    constants = (node.value for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant))
    texts = {
        re.sub("  <- .*", "", tidy(text)) for text in constants if isinstance(text, str) and len(text) < 3000
    }
    files = {
        f"{number}{suffix}": text.encode(errors="replace")
        for number, text in enumerate(sorted(texts))
        for suffix in (".py", ".sh", ".yaml")
        if re.search(r"\w.*[\n=]", text) and not matches_prefilter(text)
    }
    assert len(files) > 500
    with_prefilter, without = repo.write(files).findings(), repo.findings_without_prefilter()
    # Only a file that a rule needs must suit the shell's grammar.
    assert [item for item in without if item not in with_prefilter and item["rule"] != "unchecked-file"] == []


@pytest.mark.parametrize(
    "text",
    [
        "import paddle\npaddle.seed(1)  # automatic checkpoints, with an Engine",
        "import paddle\n# from paddle import fluid\nimport numpy as np\nlayers = getattr(paddle.nn, name)",
        "from paddle import nn\ndropout = nn.Dropout(config.dropout)\nnn.Conv2D(3, 8, (3, 3), groups=1)",
    ],
)
def test_ordinary_code_is_filtered_out(text):
    assert not matches_prefilter(text)


@pytest.mark.parametrize("module", USES)
def test_paddle_from_a_star_import_leads_to_each_use(repo, module):
    stars = "from common import *", "from .common import*", "from paddle.nn import *\nfrom os import *"
    uses = [use.replace("m.", f"{module}.").replace("(m", f"({module}") for use in USES[module]]
    jobs = [f"{star}\n{use}\n" for star in stars for use in uses]
    findings = repo.write({f"{number}.py": job.encode() for number, job in enumerate(jobs)}).findings()
    assert len({finding["path"] for finding in findings if finding["rule"] != "unchecked-file"}) == len(jobs)
    assert findings == repo.findings_without_prefilter()


@pytest.mark.parametrize(
    "head",
    ["", '"""Text."""\n', "from __future__ import annotations\n", "nonlocal x\n", "return\n", " ", "\f"],
)
def test_the_quick_test_of_syntax_agrees_with_the_parser(repo, head):
    bodies = [
        "x = 1",
        "x = (",
        "print 1",
        "def f(a, a): pass",
        "f'{'",
        "x\n  y",
        "x = '''\n\ndef f(): pass\n'''",
        "if x:\n\ndef f(): pass",
        "@a\n\n@b\n\nclass C: pass",
        "x = " + "1 + " * 20_000 + "1",
    ]
    findings = repo.write({f"{at}.py": (head + body).encode() for at, body in enumerate(bodies)}).findings()
    assert {"1.py", "2.py", "4.py", "5.py"} <= {finding["path"] for finding in findings}
    assert findings == repo.findings_without_prefilter()
