"""`from_pretrained` of a folder in PyTorch's layout under `fast_loading`, against the library alone."""

import shutil
from importlib import import_module
from itertools import product

import numpy as np
import paddle
import pytest
from safetensors.numpy import load_file, save_file

import paddle_ucx as ucx
from paddle_ucx.distributed.coordinator import current_coordinator
from tests.integrations.hub_folders import only_our_reader, write_hub_folder
from tests.integrations.runs import FORMERS, LIBRARY, build_model, models
from tests.integrations.test_from_pretrained import MODELS, build
from tests.launching import runs_on
from tests.samples import assert_same, reference
from tests.state.jobs import weights
from tests.state.layouts import job

CONVERT = {} if FORMERS else {"convert_from_torch": True}
FUSED = {"fuse_attention_qkv": True, "fuse_attention_ffn": True}
DEGREE = "tensor_model_parallel_size" if FORMERS else "tensor_parallel_degree"
CASES = {
    "one file": ({}, {}),
    "three files, bfloat16": ({"files": 3, "dtype": "bfloat16"}, {}),
    "tied": ({"tie_word_embeddings": True}, {}),
    "bfloat16 to float32": ({"dtype": "bfloat16"}, {"dtype": "float32"}),
    "float16 to bfloat16": ({"dtype": "float16"}, {"dtype": "bfloat16"}),
    "float32 to bfloat16": ({}, {"dtype": "bfloat16"}),
    "float32 to float16": ({}, {"dtype": "float16"}),
}
if not FORMERS:
    CASES["fused"] = {"files": 3, "dtype": "bfloat16"}, FUSED
    CASES["qwen2, fused"] = {"family": "Qwen2", "files": 2}, FUSED


def load(folder, kind="AutoModelForCausalLM", **options):
    return getattr(models, kind).from_pretrained(str(folder), **CONVERT | options)


def by_the_library(folder, kind="AutoModelForCausalLM", **options):
    """From a copy, since both libraries write into the folder."""
    copy = folder.with_name(f"{folder.name}-copy")
    current_coordinator().run_on_rank0(
        "copy", lambda: bool(shutil.copytree(folder, copy, dirs_exist_ok=True))
    )
    return weights(load(copy, kind, **options))


@pytest.mark.parametrize("case", CASES)
def test_it_gives_the_librarys_weights_and_leaves_the_folder_as_it_was(tmp_path, case):
    stored, options = CASES[case]
    folder = write_hub_folder(tmp_path / "hub", **stored)
    names = sorted(folder.iterdir())
    with only_our_reader() as sizes:
        model = load(folder, **options)
    assert_same(model.state_dict(), by_the_library(folder, **options))
    assert sum(sizes) == sum(array.nbytes for array in reference(folder).values())
    assert sorted(folder.iterdir()) == names


@pytest.mark.parametrize("tied", [False, True])
def test_lazy_parameters_get_their_memory_from_the_load(tmp_path, tied):
    folder = write_hub_folder(tmp_path / "hub", files=2, tie_word_embeddings=tied)
    with only_our_reader():
        model = load(folder, low_cpu_mem_usage=True)
    assert_same(model.state_dict(), by_the_library(folder))


def test_the_model_without_its_head_loads_too(tmp_path):
    folder = write_hub_folder(tmp_path / "hub")
    with only_our_reader():
        model = load(folder, "LlamaModel")
    assert_same(model.state_dict(), by_the_library(folder, "LlamaModel"))


def test_a_tensor_of_another_shape_is_an_error(tmp_path):
    folder = write_hub_folder(tmp_path / "hub")
    for size in 32, 128:
        with ucx.fast_loading(), pytest.raises(ucx.CheckpointError, match=rf"target is \[{size}, 16\]"):
            load(folder, vocab_size=size)


def test_a_folder_of_another_model_is_an_error(tmp_path):
    folder = write_hub_folder(tmp_path / "hub")
    save_file({"encoder.weight": np.ones(2, "float32")}, folder / "model.safetensors", {"format": "pt"})
    with ucx.fast_loading(), pytest.raises(ucx.CheckpointError, match="it has 'encoder"):
        load(folder)


def test_a_folder_that_the_library_has_loaded_before_still_loads(tmp_path):
    expected = weights(load(folder := write_hub_folder(tmp_path / "hub")))
    with only_our_reader():
        assert_same(load(folder).state_dict(), expected)


def on_ranks(tmp_path, **stored):
    current_coordinator().run_on_rank0("write", lambda: bool(write_hub_folder(tmp_path / "hub", **stored)))
    return tmp_path / "hub"


def at_this_rank():
    return {DEGREE: 2, "tensor_parallel_rank": paddle.distributed.get_rank()}


def held_bytes(model):
    return sum(parameter.numpy().nbytes for parameter in model.parameters())


@pytest.fixture
def without_a_gpu(monkeypatch):
    monkeypatch.setattr(paddle.Tensor, "cuda", lambda tensor: tensor)  # for Paddle's loader


@runs_on(slow=[job("pipeline")])
@pytest.mark.parametrize("tied", [False, True])
def test_a_stage_reads_only_its_layers(tmp_path, monkeypatch, without_a_gpu, tied):
    folder, kind = on_ranks(tmp_path, files=3, tie_word_embeddings=tied), "LlamaForCausalLMPipe"
    if not FORMERS:  # its pipeline has no mappings of its own
        mappings = models.LlamaForCausalLM._get_name_mappings
        monkeypatch.setattr(models.LlamaForCausalLMPipe, "_get_name_mappings", mappings)
    with only_our_reader() as sizes:
        model = load(folder, kind)
    # PaddleNLP sends a tied head from the first stage.
    assert sum(sizes) == held_bytes(model) or (tied and not FORMERS and sum(sizes) < held_bytes(model))
    whole = by_the_library(folder, "LlamaForCausalLM")
    assert_same(model.state_dict(), {key: whole[key] for key in model.state_dict()})
    assert len(model.state_dict()) < len(whole)


if FORMERS:

    @pytest.mark.parametrize("name", MODELS)
    @pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.slow)])
    def test_it_reads_what_save_pretrained_wrote(tmp_path, name, dtype):
        (saved := build(name)).save_pretrained(str(tmp_path / "hub"), max_shard_size="20KB")
        kind = type(saved).__name__
        with only_our_reader():
            model = load(tmp_path / "hub", kind, dtype=dtype)
        assert_same(model.state_dict(), by_the_library(tmp_path / "hub", kind, dtype=dtype))

    def test_it_reads_an_adapter_that_save_pretrained_wrote(tmp_path):
        saved = build_model(lora=True)
        for parameter in saved.get_trainable_state_dict().values():
            parameter.set_value(paddle.randn(parameter.shape))
        saved.save_pretrained(str(tmp_path))
        with only_our_reader():
            loaded = import_module(f"{LIBRARY}.peft").LoRAModel.from_pretrained(build_model(), str(tmp_path))
        assert_same(loaded.model.state_dict(), weights(saved.model))

    def test_a_missing_tensor_is_named(tmp_path):
        folder = write_hub_folder(tmp_path / "hub", without=["model.layers.1.mlp.up_proj.weight"])
        with (
            ucx.fast_loading(),
            pytest.raises(ucx.CheckpointError, match=r"lacks 'model\.layers\.1\.mlp\.up"),
        ):
            load(folder)

    def test_the_variant_that_was_asked_for_is_read(tmp_path):
        folder = write_hub_folder(tmp_path / "hub")
        doubled = {key: 2 * array for key, array in load_file(folder / "model.safetensors").items()}
        save_file(doubled, folder / "model.doubled.safetensors", {"format": "pt"})
        with only_our_reader():
            plain, variant = weights(load(folder)), load(folder, variant="doubled")
        assert_same(variant.state_dict(), {key: 2 * array for key, array in plain.items()})

    def test_pytorchs_layout_that_was_saved_as_numpy_arrays_loads_as_in_the_library(tmp_path):
        folder = write_hub_folder(tmp_path / "hub")
        save_file(load_file(folder / "model.safetensors"), folder / "model.safetensors", {"format": "np"})
        with only_our_reader():
            model = load(folder)
        assert_same(model.state_dict(), by_the_library(folder))

    @runs_on(job("tensor"))
    @pytest.mark.parametrize(
        "name",
        [
            "ernie, fused",
            *(pytest.param(name, marks=pytest.mark.slow) for name in ("tied", "phi3, reordered")),
        ],
    )
    def test_a_rank_reads_only_its_slices_from_either_layout(tmp_path, without_a_gpu, name):
        whole, hub, own = build(name), tmp_path / "hub", tmp_path / "own"
        kind = type(whole).__name__
        ucx.save(hub, whole)

        def write_in_paddles_layout():
            whole.config.save_pretrained(str(own))
            save_file(weights(whole), own / "model.safetensors", {"format": "np"})

        current_coordinator().run_on_rank0("write", write_in_paddles_layout)
        expected = by_the_library(hub, kind, **at_this_rank())
        for folder in hub, own:
            with only_our_reader() as sizes:
                model = load(folder, kind, **at_this_rank())
            assert_same(model.state_dict(), expected)
            assert held_bytes(model) < 0.6 * held_bytes(whole)
            assert sum(sizes) == held_bytes(model) or (name == "tied" and folder == own)
        # Paddle describes a fused shard as one box, so the order in these files is that of two ranks.
        for saved in "flex", "trainers/model_state":
            paddle.distributed.save_state_dict(model.sharded_state_dict(), str(tmp_path / saved))
        for folder, original in product(("flex", "trainers"), (model, whole)):
            with only_our_reader():
                loaded = load(tmp_path / folder, kind, config=original.config)
            assert_same(loaded.state_dict(), weights(original))

else:

    @runs_on(job("tensor"))
    @pytest.mark.parametrize(
        "options", [FUSED, pytest.param({}, marks=pytest.mark.slow)], ids=["fused", "plain"]
    )
    def test_a_rank_reads_only_its_slices(tmp_path, options):
        """The library does not split what it converts, so the oracle is its converted copy."""
        folder, converted = on_ranks(tmp_path, files=3), tmp_path / "converted"
        with only_our_reader() as sizes:
            model = load(folder, **options | at_this_rank())
        assert sum(sizes) == held_bytes(model)
        whole = by_the_library(folder, **options)

        def write_converted():
            model.config.save_pretrained(str(converted))
            save_file(whole, converted / "model.safetensors", {"format": "np"})

        current_coordinator().run_on_rank0("write", write_converted)
        expected = type(model).from_pretrained(str(converted), **options | at_this_rank())
        assert_same(model.state_dict(), weights(expected))
        assert held_bytes(model) < 0.6 * sum(array.nbytes for array in whole.values())

    @runs_on(job("tensor"))
    def test_a_rank_reads_only_its_slices_of_a_pickle(tmp_path):
        whole = build("qwen2, fused")
        current_coordinator().run_on_rank0("write", lambda: whole.save_pretrained(str(tmp_path)))
        options = at_this_rank() | {"convert_from_torch": False}
        with only_our_reader() as sizes:
            model = load(tmp_path, **options)
        assert sum(sizes) == held_bytes(model)
        assert_same(model.state_dict(), weights(load(tmp_path, **options)))

    def test_mismatched_sizes_can_be_ignored(tmp_path):
        folder = write_hub_folder(tmp_path / "hub")
        with only_our_reader():
            loaded = weights(load(folder, vocab_size=32, ignore_mismatched_sizes=True))
        expected = by_the_library(folder)
        assert {key for key in loaded if not np.array_equal(loaded[key], expected[key])} == {
            "llama.embed_tokens.weight",
            "lm_head.weight",
        }

    def test_a_conversion_that_computes_is_left_to_the_library(tmp_path, caplog):
        class Scaled(models.LlamaForCausalLM):
            @classmethod
            def _get_name_mappings(cls, config):
                first, *others = super()._get_name_mappings(config)
                first.action = lambda tensor: tensor * 2
                return [first, *others]

        folder = write_hub_folder(tmp_path / "hub")
        with ucx.fast_loading():
            loaded = weights(Scaled.from_pretrained(str(folder), **CONVERT))
        assert_same(loaded["llama.embed_tokens.weight"], 2 * reference(folder)["model.embed_tokens.weight"])
        assert caplog.text.count("own loader") == 1

    def test_a_model_with_a_loader_of_its_own_gets_tensors(tmp_path):
        class Negated(models.LlamaForCausalLM):
            def set_state_dict(self, state_dict):
                return super().set_state_dict({key: -tensor for key, tensor in state_dict.items()})

        folder = write_hub_folder(tmp_path / "hub")
        with only_our_reader():
            model = Negated.from_pretrained(str(folder), **CONVERT)
        assert_same(model.state_dict(), {key: -array for key, array in by_the_library(folder).items()})

    def test_a_conversion_outside_from_pretrained_gives_tensors(tmp_path):
        folder = write_hub_folder(tmp_path / "hub")
        config = models.LlamaConfig.from_pretrained(str(folder))
        with ucx.fast_loading():
            state = models.LlamaForCausalLM.convert(str(folder / "model.safetensors"), config, str(tmp_path))
        assert_same(np.asarray(state["lm_head.weight"]), reference(folder)["lm_head.weight"].T)

    @pytest.mark.parametrize("files", [1, 3])
    def test_without_the_option_the_log_names_it(tmp_path, caplog, files):
        with ucx.fast_loading(), pytest.raises((OSError, ValueError), match=r"valid metadata|corrupted"):
            load(write_hub_folder(tmp_path / "hub", files=files), convert_from_torch=None)
        assert caplog.text.count("convert_from_torch is not set") == 1
