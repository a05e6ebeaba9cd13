import json
import subprocess

import pytest

from tests.legacy_migration.checker.marks import OLD_ENGINE, sides, tidy

SECRET = "hunter2-9f8e7d"
OUTPUT = {"name": "stdout", "output_type": "stream", "text": [f"paddle.fluid {SECRET} 模型\n"]}
IMPORT = "from paddle.distributed.fleet import auto"


def notebook(*cells, as_lines=True, language="python", **layout):
    """Its first cell is Markdown."""
    code = [
        {
            "cell_type": "code",
            "execution_count": 1.50,
            "metadata": {"tags": ["a"]},
            "outputs": [OUTPUT],
            "source": tidy(cell).splitlines(keepends=True) if as_lines else tidy(cell),
        }
        for cell in cells
    ]
    text = {"cell_type": "markdown", "metadata": {}, "source": [tidy("import paddle.fluid\n@FLAG=0")]}
    metadata = {"kernelspec": {"language": language}}
    content = {"cells": [text, *code], "metadata": metadata, "nbformat": 4, "nbformat_minor": 4}
    return json.dumps(content, **{"indent": 1, "ensure_ascii": False} | layout).encode()


def found(repo, *cells):
    findings = repo.write({"a.ipynb": notebook(*cells)}).findings()
    assert findings == repo.findings_without_prefilter()
    return [f"{finding['cell']}:{finding['line']} {finding['rule']}" for finding in findings]


def test_names_flow_across_cells_and_a_location_names_its_cell(repo):
    assert found(repo, IMPORT, "", "x = '模型'\n'模'; e = auto.Engine(m)", "e.cost()") == [
        "4:2 auto-engine",
        "5:1 engine-internals",
    ]
    assert "a.ipynb:cell 4:2:10: error" in repo.run("check").out
    result = json.loads(repo.run("check", "--format", "sarif").out)["runs"][0]["results"][0]
    line = result["locations"][0]["physicalLocation"]["region"]["startLine"]
    assert "auto.Engine(m)" in repo.read("a.ipynb").split("\n")[line - 1]
    assert result["message"]["text"].startswith("Cell 4, line 2: ")


CELLS = {
    "!export @FLAG=False && python train.py": "1 executor-flag",
    "if old:\n    !@INERT=0 \\\n      python train.py": "2 removed-flag",
    "log = !python train.py --pipeline_schedule_mode stream": "1 stream-schedule",
    "%env @FLAG=False": "1 executor-flag",
    "%env FLAGS_enable_pir_api 0": "1 pir-disabled",
    "%set_env FLAGS_enable_pir_api=1": None,
    "env @FLAG=False": "1 executor-flag",
    "%%bash\n# @FLAG=0\necho @FLAG=0\nexport @FLAG=0": "4 executor-flag",
    "\n\n%%script /bin/bash\nexport @FLAG=0": "3 executor-flag",
    "%%writefile job.yaml\nenv:\n  @FLAG: 0": "3 executor-flag",
    "%%writefile job.py\nimport paddle.fluid": "2 fluid",
    "%%capture out\n%%time\nimport paddle.fluid": "3 fluid",
    "%time engine = auto.Engine(m)": "1 auto-engine",
    "engine = %timeit -n 3 -o auto.Engine(m)": "1 auto-engine",
    "    x = 1\n    auto.Engine(m)": "2 auto-engine",
    ">>> if x:\n...     auto.Engine(m)": "2 auto-engine",
    "%%script python2\nprint 1": None,
    "await f()\nauto.Engine(m)": "2 auto-engine",
    "x = (1\n% auto.Engine\n!= 2)": "2 auto-engine",
    "'''\n!export @FLAG=0\n'''": None,
    "%%markdown\n@FLAG=0 and auto.Engine": None,
    "%matplotlib inline\nauto.Engine?\n??auto\n!ls 模型\n%time for x in y: pass": None,
    "pip install paddlepaddle==2.6.2": None,
}


@pytest.mark.parametrize("cell", CELLS)
def test_magics(repo, cell):
    assert found(repo, IMPORT, cell) == [f"3:{CELLS[cell]}"] * bool(CELLS[cell])


def test_a_broken_cell_hides_no_other_and_nothing_is_changed(repo):
    cells = "x = '''\n@INERT=0", OLD_ENGINE, "'''"
    assert found(repo, *cells) == ["2:1 unchecked-file", "2:2 removed-flag", "3:2 auto-engine"]
    assert (repo.fix().status, repo.read("a.ipynb")) == (1, notebook(*cells).decode())


CHANGES = [
    """
     !pip install paddlepaddle  # 安装
     import os
    -os.environ["@INERT"] = "0"
     from paddle.distributed.fleet import auto
    +from legacy_migration.runtime import Engine
    """,
    "-%env @INERT=0\n",
    "-!export @INERT=0\n-!@INERT=0 python a.py\n+!python a.py\n if x:\n-    %env @INERT 0\n+    pass\n",
    " %%bash\n-export @INERT=0 A=1\n+export A=1\n-export @INERT=0\n python a.py\n",
    "-%time engine = auto.Engine('<模型>')\n+%time engine = Engine('<模型>')\n",
]
FORMS = {
    "Jupyter": lambda cells: notebook(*cells) + b"\n",
    "escaped": lambda cells: notebook(*cells, indent=2, ensure_ascii=True),
    "one line": lambda cells: notebook(*cells, indent=None, separators=(",", ":")),
    "one string": lambda cells: notebook(*cells, as_lines=False),
    "Windows": lambda cells: b"\xef\xbb\xbf" + notebook(*cells).replace(b"\n", b"\r\n"),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_fix_changes_only_its_lines(repo, form):
    before, after = zip(*([side.rstrip("\n") for side in sides(change)] for change in CHANGES), strict=True)
    repo.write({"a.ipynb": FORMS[form](before)})
    patch = repo.run("fix", "--diff", "--show-values").out.encode()
    assert repo.fix().status == 0
    assert repo.read("a.ipynb") == FORMS[form](after).decode()
    repo.write({"a.ipynb": FORMS[form](before)})
    subprocess.run(["git", "apply", "-p0"], input=patch, check=True, capture_output=True, timeout=60)
    assert repo.read("a.ipynb") == FORMS[form](after).decode()


def test_line_ends_within_a_cell_stay(repo):
    repo.write({"a.ipynb": notebook(OLD_ENGINE).replace(b'\\n"', b'\\r\\n"')}).fix()
    assert json.loads(repo.read("a.ipynb"))["cells"][1]["source"] == [
        f"{IMPORT}\r\n",
        "from legacy_migration.runtime import Engine\r\n",
        "engine = Engine(model, loss, optimizer)\r\n",
    ]


@pytest.mark.parametrize(
    "cells",
    [
        ["%%writefile job.py\n" + OLD_ENGINE],
        ["%%time\nimport os; x = 1", "%%time\nos.environ['@INERT'] = '0'"],
        ["%%bash\nexport @INERT=0"],
        ["from paddle.distributed.fleet.fleet_executor_utils import TaskNode", "!echo {TaskNode}"],
    ],
)
def test_what_a_magic_needs_stays(repo, cells):
    before = repo.write({"a.ipynb": notebook(*cells)}).contents()
    assert (repo.fix().status, repo.contents()) == (1, before)


def test_the_flag_is_carried_unless_a_command_inherits_it(repo):
    cells = "import os\nos.environ['@FLAG'] = 'False'", OLD_ENGINE
    repo.write({"a.ipynb": notebook(*cells), "b.ipynb": notebook(*cells, "!python train.py")}).fix()
    assert ["new_executor=False" in repo.read(name) for name in ("a.ipynb", "b.ipynb")] == [True, False]


def test_a_notebook_is_a_job(repo):
    net = f"{IMPORT}\nauto.shard_tensor(x, mesh, [None])\n"
    repo.write({"net.py": net, "a.ipynb": notebook("import net", OLD_ENGINE)})
    assert (repo.fix("net.py").status, repo.read("net.py")) == (1, net)
    assert repo.fix().status == 0


@pytest.mark.parametrize("layout", [{}, {"indent": None}, {"as_lines": False}])
@pytest.mark.parametrize("command", ["check", "check --format json", "check --format sarif", "fix --diff"])
def test_no_secret_is_shown(repo, command, layout):
    cells = (
        f"!TOKEN={SECRET} @INERT=0 python a.py --password {SECRET}",
        f"%env KEY={SECRET}\n%env @INERT=0\n%env PASS {SECRET}",
        f"%%bash\nlogin {SECRET}\nexport @INERT=0 A={SECRET}\nlogin {SECRET}",
        f"{IMPORT}\n%time auto.Engine('{SECRET}')",
    )
    repo.write({"a.ipynb": notebook(*cells, **layout), "b.ipynb": notebook(f"login {SECRET} @INERT=0")})
    done = repo.run(*command.split())
    assert (done.status, "a.ipynb" in done.out, SECRET in done.out + done.err) == (1, True, False)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (notebook(IMPORT)[:-9], "its JSON is not valid"),
        (b'{"worksheets": []}', "no list of cells"),
        (b"[]", "no list of cells"),
        (b'{"cells": [{"cell_type": "code", "source": [1]}]}', "cell 1 is not text"),
        (b'{"cells": [null]}', "cell 1 is not text"),
        (b"[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_notebook_is_reported(repo, content, cause):
    findings = repo.write({"a.ipynb": content}).findings("--select", "unchecked-file")
    assert [cause in finding["message"] for finding in findings] == [True]


def test_what_is_left_out_and_what_is_not(repo):
    large = notebook(OLD_ENGINE).replace(SECRET.encode(), b"x" * 6_000_000)
    files = {"empty.ipynb": b"", "r.ipynb": notebook("x <- 1 +", language="R"), "large.ipynb": large}
    repo.write(files | {".ipynb_checkpoints/a.ipynb": notebook(OLD_ENGINE)})
    assert repo.locations() == repo.locations("--known-only", *files) == ["large.ipynb:2 auto-engine"]
