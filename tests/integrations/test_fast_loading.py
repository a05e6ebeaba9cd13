import json
import sys
from importlib import import_module

import paddle
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import paddle_ucx as ucx
from tests.integrations.hub_folders import only_our_reader
from tests.integrations.runs import DEFAULT_FORMAT, FORMERS, LIBRARY, Job, assert_continues, build_model
from tests.samples import INDEX, UPSTREAM, assert_same, reference, write_checkpoint, write_file
from tests.state.jobs import flip_bit, weights

OPTIONS = {"load_checkpoint_format": "unified_checkpoint"} if FORMERS else {}
KIND = type(build_model())


def holders():
    modules = [module for name, module in sys.modules.items() if name.startswith(f"{LIBRARY}.")]
    return {
        module: vars(module)["load_state_dict"] for module in modules if "load_state_dict" in vars(module)
    }


@pytest.mark.parametrize("name", ["pf-base", "pf2-dp", "pf-bf16h"] if FORMERS else ["nlp2-tp", "nlp-bf16h"])
def test_it_gives_the_model_that_from_pretrained_gives(name, caplog):
    expected = KIND.from_pretrained(str(UPSTREAM / name), **OPTIONS)
    with ucx.fast_loading():
        model = KIND.from_pretrained(str(UPSTREAM / name), **OPTIONS)
    assert_same(model.state_dict(), weights(expected))
    assert "own loader" not in caplog.text


def test_it_checks_checksums_and_undoes_itself_after_an_error(tmp_path):
    ucx.save(tmp_path / "c", build_model())
    flip_bit(tmp_path / "c" / "model-00001-of-00001.safetensors", 100_000)
    before = holders()
    with pytest.raises(ucx.CheckpointError, match="checksum"), ucx.fast_loading(), ucx.fast_loading():
        KIND.from_pretrained(str(tmp_path / "c"), **OPTIONS)
    assert before.items() <= holders().items()
    assert len(set(holders().values())) == len(set(before.values()))


def test_a_module_that_imports_the_loader_within_the_block_gets_the_librarys_afterwards(tmp_path):
    ucx.save(tmp_path / "c", build_model())
    flip_bit(file := tmp_path / "c" / "model-00001-of-00001.safetensors", 100_000)
    with ucx.fast_loading():
        imported = import_module(f"{LIBRARY}.transformers.model_utils").load_state_dict
        with pytest.raises(ucx.CheckpointError, match="checksum"):
            imported(str(file))
    assert len(imported(str(file))) == len(reference(tmp_path / "c"))


@pytest.mark.parametrize("options", [OPTIONS, {}] if FORMERS else [{}])
def test_lora_adapters_load_through_it(tmp_path, caplog, options):
    trained = Job({"max_steps": 2}, model={"lora": True}).ours(tmp_path).model
    with ucx.fast_loading():
        loaded = import_module(f"{LIBRARY}.peft").LoRAModel.from_pretrained(
            build_model(), str(tmp_path / "checkpoint-2"), **options
        )
    assert_same(loaded.model.state_dict(), weights(trained.model))
    assert "own loader" not in caplog.text


def sharded(folder):
    """A model in several files, and the file of each key."""
    model = build_model()
    options = {"save_checkpoint_format": "flex_checkpoint"} if FORMERS else {"safe_serialization": True}
    model.save_pretrained(str(folder), max_shard_size="5KB", **options)
    return model, json.loads((folder / INDEX).read_text())["weight_map"]


def rewrite(path, change, **metadata):
    with safe_open(path, "np") as file:
        metadata = (file.metadata() or {}) | metadata
    save_file(change(load_file(path)), path, metadata or None)


def test_the_index_decides_which_file_holds_a_tensor(tmp_path):
    model, files = sharded(tmp_path)
    key = next(key for key in files if "embed_tokens" in key)
    stale = load_file(tmp_path / files[key])[key] + 1
    for name in set(files.values()) - {files[key]}:
        rewrite(tmp_path / name, lambda arrays: arrays | {key: stale})
    with ucx.fast_loading():
        for options in OPTIONS, {}:
            assert_same(KIND.from_pretrained(str(tmp_path), **options).state_dict(), weights(model))
        if FORMERS:  # Paddle's loader, which reads no index, must not get such a folder
            rewrite(tmp_path / files[key], dict, format="mlx")
            with pytest.raises(ucx.CheckpointError, match=r"second copy of.*embed_tokens"):
                KIND.from_pretrained(str(tmp_path))


@pytest.mark.parametrize("options", [OPTIONS, {}] if FORMERS else [{}])
def test_a_tensor_that_only_the_index_has_is_an_error(tmp_path, options):
    _, files = sharded(tmp_path)
    key = next(key for key in files if "embed_tokens" in key)
    rewrite(tmp_path / files[key], lambda arrays: {name: arrays[name] for name in arrays.keys() - {key}})
    with ucx.fast_loading(), pytest.raises(ucx.CheckpointError, match="the file has no such tensor"):
        KIND.from_pretrained(str(tmp_path), **options)


def test_an_unknown_format_is_not_guessed(tmp_path):
    for name in set(sharded(tmp_path)[1].values()):
        rewrite(tmp_path / name, dict, format="mlx")
    with ucx.fast_loading(), pytest.raises(ucx.CheckpointError, match="format 'mlx' does not tell"):
        KIND.from_pretrained(str(tmp_path), **OPTIONS)


def test_two_formats_must_hold_the_same_weights(tmp_path):
    old, _ = sharded(tmp_path)
    pickle = str(tmp_path / "model_state.pdparams")
    paddle.save(old.state_dict(), pickle)
    with only_our_reader():
        assert_same(KIND.from_pretrained(str(tmp_path)).state_dict(), weights(old))
    paddle.save((new := build_model(seed=8)).state_dict(), pickle)
    with only_our_reader():
        for options in OPTIONS, {}:
            with pytest.raises(ucx.CheckpointError, match=r"two versions.*model_state\.pdparams"):
                KIND.from_pretrained(str(tmp_path), **options)
        for model, choice in (old, True), (new, False):
            assert_same(
                KIND.from_pretrained(str(tmp_path), use_safetensors=choice).state_dict(), weights(model)
            )


def test_a_single_file_beside_an_index_is_an_error(tmp_path):
    sharded(tmp_path)
    write_file(tmp_path / "model.safetensors", weights(build_model(seed=8)))
    with ucx.fast_loading(), pytest.raises(ucx.CheckpointError, match="two versions"):
        KIND.from_pretrained(str(tmp_path))


def test_a_model_that_gets_no_tensor_is_an_error(tmp_path):
    model = build_model()
    write_checkpoint(tmp_path, {f"wrapper.{key}": values for key, values in weights(model).items()})
    model.config.save_pretrained(str(tmp_path))
    with ucx.fast_loading(), pytest.raises(ucx.CheckpointError, match="nothing was loaded"):
        KIND.from_pretrained(str(tmp_path), **OPTIONS)


if FORMERS:

    @pytest.mark.parametrize("options", [OPTIONS, {}])
    def test_paddles_layout_is_not_transposed(options):
        with ucx.fast_loading():
            model = KIND.from_pretrained(str(UPSTREAM / "pf-nohf"), **options)
        assert_same(model.state_dict(), reference(UPSTREAM / "pf-nohf"))

    @pytest.mark.parametrize("options", [OPTIONS, {}])
    def test_a_pickle_is_not_taken_for_pytorchs(tmp_path, options):
        saved = build_model(intermediate_size=16, vocab_size=16)  # every weight is square
        saved.save_pretrained(str(tmp_path), save_checkpoint_format="unified_checkpoint", save_to_hf=False)
        with only_our_reader():
            assert_same(KIND.from_pretrained(str(tmp_path), **options).state_dict(), weights(saved))

    def test_a_trainers_flex_checkpoint_loads_as_a_model(tmp_path):
        saved = Job({"max_steps": 1} | DEFAULT_FORMAT).ours(tmp_path).model
        with only_our_reader():
            model = KIND.from_pretrained(str(tmp_path / "checkpoint-1"), config=saved.config)
        assert_same(model.state_dict(), weights(saved))
        flip_bit(tmp_path / "checkpoint-1" / "model_state" / "0_0.distcp", 60_000)
        with ucx.fast_loading(), pytest.raises(ucx.CheckpointError, match="checksum"):
            KIND.from_pretrained(str(tmp_path / "checkpoint-1"), config=saved.config)

    def test_a_trainer_resumes_within_the_block(tmp_path):
        job = Job({"max_steps": 3} | DEFAULT_FORMAT)
        uninterrupted = job.ours(tmp_path)
        with ucx.fast_loading():
            resumed = job.ours(tmp_path / "resumed", tmp_path / "checkpoint-1")
        assert_continues(resumed, uninterrupted, 1)

    def test_the_default_loader_gets_an_unknown_format_with_one_line(tmp_path, caplog):
        saved, files = sharded(tmp_path)
        for name in set(files.values()):
            rewrite(tmp_path / name, dict, format="mlx")
        with ucx.fast_loading():
            for _ in range(2):
                assert_same(KIND.from_pretrained(str(tmp_path)).state_dict(), weights(saved))
        assert caplog.text.count("own loader") == 1

else:

    @pytest.mark.parametrize("size", ["5KB", "1GB"])
    @pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
    def test_pickled_weights_are_read_in_place(tmp_path, size, dtype):
        """The library skips a file that holds only parts of a fused weight, so it gets a single one."""
        (saved := build_model().to(dtype=dtype)).save_pretrained(str(tmp_path), max_shard_size=size)
        saved.save_pretrained(str(tmp_path / "single"))
        options = {"fuse_attention_qkv": True, "fuse_attention_ffn": True}
        with only_our_reader() as sizes:
            model = KIND.from_pretrained(str(tmp_path), **options)
        assert_same(model.state_dict(), weights(KIND.from_pretrained(str(tmp_path / "single"), **options)))
        assert len(list(filter(None, sizes))) == 1

    def test_a_pickle_with_more_than_tensors_is_left_to_the_library_with_one_line(tmp_path, caplog):
        (saved := build_model()).save_pretrained(str(tmp_path), max_shard_size="5KB")
        for path in map(str, tmp_path.glob("*.pdparams")):
            paddle.save(paddle.load(path) | {"epoch": 3}, path)
        with ucx.fast_loading():
            assert_same(KIND.from_pretrained(str(tmp_path)).state_dict(), weights(saved))
        assert caplog.text.count("own loader") == 1

    def test_a_state_dict_that_is_passed_is_the_one_that_is_loaded(tmp_path):
        build_model().save_pretrained(str(tmp_path))
        other = build_model(seed=8)
        with ucx.fast_loading():
            model = KIND.from_pretrained(str(tmp_path), state_dict=dict(other.state_dict()))
        assert_same(model.state_dict(), weights(other))
