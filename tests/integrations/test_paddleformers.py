"""Against the real PaddleFormers. It runs only in that environment."""

import pytest
from paddleformers.transformers import LlamaConfig, LlamaForCausalLM

import paddle_ucx as ucx
from tests.samples import UPSTREAM, assert_same, reference, values


def llama(name):
    return LlamaForCausalLM(LlamaConfig.from_pretrained(str(UPSTREAM / name)))


@pytest.mark.parametrize("name", ["pf-base", "pf-nohf"])
def test_both_layouts_of_one_run_give_the_same_model(name):
    model = llama(name)
    ucx.load_into(model, UPSTREAM / name)
    assert_same(model.state_dict(), reference(UPSTREAM / "pf-nohf"))


def test_a_torch_layout_loads_as_in_from_pretrained():
    theirs = LlamaForCausalLM.from_pretrained(
        str(UPSTREAM / "pf2-dp"), load_checkpoint_format="unified_checkpoint"
    )
    ours = llama("pf2-dp")
    ucx.load_into(ours, UPSTREAM / "pf2-dp")
    assert_same(ours.state_dict(), {key: values(tensor) for key, tensor in theirs.state_dict().items()})


def test_what_save_pretrained_writes_by_default_loads_back(tmp_path):
    config = LlamaConfig.from_pretrained(
        str(UPSTREAM / "pf-base"), intermediate_size=16, tie_word_embeddings=False
    )
    saved, loaded = LlamaForCausalLM(config), LlamaForCausalLM(config)
    expected = {key: values(tensor) for key, tensor in saved.state_dict().items()}
    saved.save_pretrained(str(tmp_path))
    ucx.load_into(loaded, tmp_path)
    assert_same(loaded.state_dict(), expected)
