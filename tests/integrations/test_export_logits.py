"""An export gives the same logits in transformers, and what that saves gives them in the library again."""

import json
import subprocess
from pathlib import Path

import numpy as np
import paddle
import pytest

import paddle_ucx as ucx
from tests.integrations.families import MODELS, TOKENS, as_before_paddle_3_3, build, class_of, save_as_held
from tests.integrations.runs import LIBRARY
from tests.processes import ROOT

PYTHON = ROOT / ".venv" / "transformers" / "bin" / "python"
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not PYTHON.exists(), reason="`make test-transformers` builds its environment"),
]
# Paddle has no CPU kernels for ERNIE's experts.
RUNNABLE = [name for name in MODELS if name != "ernie, experts"]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp("model") for name in (*MODELS, "bfloat16")}
    for name, folder in folders.items():
        source = save_as_held(build(name if name in MODELS else "llama"), folder / "source")
        dtype = None if name in MODELS else name
        ucx.export(source, folder / "hf", "hf", dtype, max_file_size="40kB" if "," in name else "1GB")
    script = Path(__file__).with_name("transformers_logits.py")
    done = subprocess.run(
        [PYTHON, "-I", script, json.dumps(TOKENS), *folders.values()], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return folders


@pytest.fixture(autouse=True)
def _older_paddle(monkeypatch):
    as_before_paddle_3_3(monkeypatch)


def logits_of(model):
    model.eval()
    with paddle.no_grad():
        return model(paddle.to_tensor(TOKENS) % model.config.vocab_size, return_dict=True).logits.numpy()


@pytest.mark.parametrize("name", MODELS)
def test_transformers_finds_each_tensor_and_no_other(folders, name):
    assert json.loads((folders[name] / "report.json").read_text()) == {"faults": {}, "dtype": "torch.float32"}


@pytest.mark.parametrize("name", RUNNABLE)
def test_the_logits_are_the_same(folders, name):
    expected = logits_of(build(name))
    assert expected.std() > 0.1
    np.testing.assert_allclose(np.load(folders[name] / "logits.npy"), expected, atol=1e-5)


def test_a_cast_model_loads_in_its_dtype(folders):
    folder = folders["bfloat16"]
    assert json.loads((folder / "report.json").read_text()) == {"faults": {}, "dtype": "torch.bfloat16"}
    np.testing.assert_allclose(np.load(folder / "logits.npy"), logits_of(build("llama")), atol=0.03)


@pytest.mark.parametrize("name", RUNNABLE)
def test_what_transformers_saved_comes_back(folders, name):
    exported = ucx.export(folders[name] / "saved", folders[name] / "paddle", library=LIBRARY)
    config = class_of(name).config_class.from_pretrained(str(exported))
    config.fuse_rms_norm = config.fuse_swiglu = config.apply_rope_fusion = False  # no kernels on the CPU
    config._attn_implementation = "eager"
    loaded = class_of(name).from_pretrained(str(exported), config=config)
    np.testing.assert_allclose(logits_of(loaded), np.load(folders[name] / "logits.npy"), atol=1e-5)
