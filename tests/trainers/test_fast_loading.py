import sys
from importlib import import_module

import pytest

import paddle_ucx as ucx
from tests.samples import STOCK, assert_same, reference
from tests.trainers.runs import FORMERS, LIBRARY, Job, build_model
from tests.training.jobs import flip_bit, weights

OPTIONS = {"load_checkpoint_format": "unified_checkpoint"} if FORMERS else {}
KIND = type(build_model())


def holders():
    modules = [module for name, module in sys.modules.items() if name.startswith(f"{LIBRARY}.")]
    return {
        module: vars(module)["load_state_dict"] for module in modules if "load_state_dict" in vars(module)
    }


@pytest.mark.parametrize("name", ["pf-base", "pf2-dp", "pf-bf16h"] if FORMERS else ["nlp2-tp", "nlp-bf16h"])
def test_it_gives_the_model_that_from_pretrained_gives(name, caplog):
    expected = KIND.from_pretrained(str(STOCK / name), **OPTIONS)
    with ucx.fast_loading():
        model = KIND.from_pretrained(str(STOCK / name), **OPTIONS)
    assert_same(model.state_dict(), weights(expected))
    assert "stock path" not in caplog.text


def test_it_checks_checksums_and_undoes_itself_after_an_error(tmp_path):
    ucx.save(tmp_path / "c", build_model())
    flip_bit(tmp_path / "c" / "model-00001-of-00001.safetensors", 100_000)
    before = holders()
    with pytest.raises(ucx.CheckpointError, match="checksum"), ucx.fast_loading(), ucx.fast_loading():
        KIND.from_pretrained(str(tmp_path / "c"), **OPTIONS)
    assert before.items() <= holders().items()
    assert len(set(holders().values())) == len(set(before.values()))


def test_lora_adapters_load_through_it(tmp_path, caplog):
    trained = Job({"max_steps": 2}, model={"lora": True}).ours(tmp_path).model
    with ucx.fast_loading():
        loaded = import_module(f"{LIBRARY}.peft").LoRAModel.from_pretrained(
            build_model(), str(tmp_path / "checkpoint-2"), **OPTIONS
        )
    assert_same(loaded.model.state_dict(), weights(trained.model))
    assert "stock path" not in caplog.text


if FORMERS:

    def test_paddles_layout_is_not_transposed():
        with ucx.fast_loading():
            model = KIND.from_pretrained(str(STOCK / "pf-nohf"), **OPTIONS)
        assert_same(model.state_dict(), reference(STOCK / "pf-nohf"))

    def test_the_default_format_says_that_it_is_left_to_stock(tmp_path, caplog):
        saved = build_model()
        saved.save_pretrained(str(tmp_path))
        with ucx.fast_loading():
            assert_same(KIND.from_pretrained(str(tmp_path)).state_dict(), weights(saved))
        assert caplog.text.count("stock path") == 1

else:

    def test_pickled_weights_are_left_to_stock_with_one_line(tmp_path, caplog):
        saved = build_model()
        saved.save_pretrained(str(tmp_path), max_shard_size="5KB")
        with ucx.fast_loading():
            assert_same(KIND.from_pretrained(str(tmp_path)).state_dict(), weights(saved))
        assert caplog.text.count("stock path") == 1
