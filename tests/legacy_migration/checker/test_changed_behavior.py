"""What gives another result on Paddle 3, with or without an Engine: dtypes, and the files of an export."""

import subprocess
import sys

import pytest

from tests.legacy_migration.checker.marks import assert_marks, sides
from tests.processes import ROOT

DTYPES = """
    import paddle
    from paddle.base import core
    from paddle.base.core import VarDesc
    V = core.VarDesc.VarType
    HALVES = V.FP16, V.BF16
    SIZES = {V.FP32: 4}
    p.dtype == core.VarDesc.VarType.FP16  <- dtype-comparison?
    VarDesc.VarType.COMPLEX64 != p.grad.dtype  <- dtype-comparison?
    p.dtype not in (V.FP16, V.BF16) and q.dtype == V.FP32  <- dtype-comparison?
    p.dtype in HALVES  <- dtype-comparison?
    SIZES[p.dtype], SIZES.get(p.dtype, 2)  <- dtype-comparison? dtype-comparison?
    self.assertEqual(p.dtype, V.FP32)  <- dtype-comparison?
    def cast(x, given):
        kind = x.dtype
        return kind == V.FP16, given == V.FP16  <- dtype-comparison?
    p.dtype == V.FP16 or p.dtype == core.DataType.FLOAT16
    p.dtype in [V.FP16, paddle.float16]
    p.type == V.FP16, p.astype(V.FP16), p.desc.dtype() == V.FP16, p.dtype == V.STRINGS, p.dtype == other.FP16
    isinstance(p.dtype, core.VarDesc.VarType) and p.dtype == V.FP16
    if not paddle.framework.in_pir_mode():
        p.dtype == V.FP16
    if paddle.__version__ < "3":
        p.dtype == V.FP16
    class Buffer:
        def __init__(self):
            self.dtype = V.FP16
        def is_half(self):
            return self.dtype == V.FP16
"""


def test_the_names_of_dtypes(repo):
    job = """
    SIZES = {"FP32": 4, "INT8": 1}
    x.dtype.name == "FP16"  <- dtype-comparison?
    "BF16" != x.grad.dtype.name  <- dtype-comparison?
    x.dtype.name in ("FP16", "FLOAT16", "BF16")  <- dtype-comparison?
    SIZES[x.dtype.name]  <- dtype-comparison?
    kind = x.dtype
    name = kind.name
    name == "FP64"  <- dtype-comparison?
    x.dtype.name in ("FP16", "FLOAT16")
    x.dtype.name == "FP16" or x.dtype.name == "FLOAT16"
    x.dtype.name == "INT64", x.name == "FP16", header.dtype == "BF16"
    """
    assert_marks(repo, {"job.py": job})


def test_dtypes(repo):
    assert_marks(repo, {"job.py": DTYPES})


CHANGES = {
    "paddle is there": """
         import paddle
         from paddle.base import core
        -x.dtype in [core.VarDesc.VarType.FP16, core.VarDesc.VarType.BF16]
        +x.dtype in [paddle.float16, paddle.bfloat16]
    """,
    "under another name": """
         import paddle as pd
        -x.dtype == pd.base.core.VarDesc.VarType.INT64
        +x.dtype == pd.int64
    """,
    "paddle is missing": """
         from paddle.framework import core  # noqa
        +import paddle
         def f(x, y):
        -    return x.dtype == core.VarDesc.VarType.FP16, y.dtype == core.VarDesc.VarType.BOOL
        +    return x.dtype == paddle.float16, y.dtype == paddle.bool
    """,
}


@pytest.mark.parametrize("case", CHANGES)
def test_a_comparison_gets_paddles_dtype(repo, case):
    before, after = sides(CHANGES[case])
    assert (repo.write({"job.py": before.encode()}).fix().status, repo.read("job.py")) == (0, after)


@pytest.mark.parametrize(
    "text",
    [
        "config.dtype == V.FP16",
        "class A:\n    def f(self): return self.dtype == V.FP16",
        "HALF = V.FP16\nx.dtype == HALF",
        "kind = x.dtype\nkind = given\nkind == V.FP16",
        "def f(paddle): return x.dtype == V.FP16",
    ],
)
def test_a_comparison_stays_if_the_fix_might_change_it(repo, text):
    before = repo.write(
        {"job.py": f"from paddle.base import core\nV = core.VarDesc.VarType\n{text}"}
    ).contents()
    assert (repo.fix().status, repo.contents()) == (1, before)


JOB = """
    import os
    from paddle import jit, nn, ones, static
    from paddle.base.core import VarDesc
    V = VarDesc.VarType
    x = ones([1]).astype("float16")
    jit.save(nn.Linear(2, 2), "out/net", input_spec=[static.InputSpec([None, 2])])
    print(x.dtype == V.FP16, x.dtype in (V.FP32, V.BF16), x.dtype != V.FP16, *sorted(os.listdir("out")))
"""


def test_on_both_versions_of_paddle(repo):
    def printed(python):
        subprocess.run(["rm", "-rf", "out"], check=True, timeout=60)
        done = subprocess.run([python, "job.py"], capture_output=True, text=True, check=True, timeout=200)
        return done.stdout.splitlines()[-1]

    repo.write({"job.py": JOB})
    assert printed(sys.executable) == "False False True net.json net.pdiparams"
    assert repo.fix().status == 0
    assert printed(sys.executable) == "True False False net.json net.pdiparams"
    old = printed(ROOT / ".venv" / "paddle2" / "bin" / "python")
    assert old == "True False False net.pdiparams net.pdiparams.info net.pdmodel"


EXPORT = "from paddle import jit\njit.save(model, prefix)"
USERS = {
    "predict.py": '''
        """Loads model.pdmodel."""
        import os, paddle
        Config(prefix + ".pdmodel", prefix + ".pdiparams")  <- pdmodel-suffix?
        os.path.exists(f"{prefix}.pdmodel")  <- pdmodel-suffix?
        name.split(".")[-1] == "pdmodel"  <- pdmodel-suffix?
        copy("model.pdiparams.info"), open("config.json")  <- pdmodel-suffix?
        print(f"Saved {prefix}.pdmodel"), parser.add_argument("--model", help="a .pdmodel")
        raise IOError(f"No {prefix + '.pdmodel'}")
        FILES = {"model.pdmodel": "https://example.invalid/model"}
        def either(prefix):
            return prefix + (".json" if os.path.exists(prefix + ".json") else ".pdmodel")
        suffix = new_suffix if paddle.__version__ >= "3" else ".pdmodel"
    ''',
    "deploy.sh": """
        # model.pdmodel
        paddle2onnx --model_filename model.pdmodel  <- pdmodel-suffix?
        wget https://example.invalid/model.pdmodel
        echo wrote model.pdmodel
    """,
    "serve.yaml": "model_file: out/model.pdmodel  <- pdmodel-suffix?\ndescription: model.pdmodel",
}


def test_the_old_suffix_counts_only_in_a_project_that_exports(repo):
    assert_marks(repo, {name: text.replace("  <- pdmodel-suffix?", "") for name, text in USERS.items()})
    assert_marks(repo, USERS | {"export.py": EXPORT})
