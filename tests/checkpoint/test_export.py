"""Exports from each format, compared bit for bit, and what they refuse."""

import errno
import json
import shutil
import tracemalloc

import numpy as np
import paddle
import pytest
import safetensors
from safetensors.numpy import save_file

import paddle_ucx as ucx
from paddle_ucx.checkpoint.export import streaming
from paddle_ucx.checkpoint.io import stream_writer
from paddle_ucx.cli import main
from tests.processes import python, without_paddle
from tests.samples import DATA, UPSTREAM, assert_same, noise, reference, write_checkpoint, write_file
from tests.state.jobs import adamw, build, flip_bit, train, weights

LLAMA = {"model_type": "llama", "vocab_size": 10, "hidden_size": 8, "intermediate_size": 6}
LLAMA |= {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2}
LLAMA |= {"max_position_embeddings": 16, "rms_norm_eps": 1e-6, "tie_word_embeddings": False}
LAYER = "model.layers.0"
SHAPES = {"model.embed_tokens": (10, 8), "model.norm": (8,), "lm_head": (10, 8)}
SHAPES |= {f"{LAYER}.{name}_layernorm": (8,) for name in ("input", "post_attention")}
SHAPES |= {f"{LAYER}.self_attn.{name}_proj": (8 if name in "qo" else 4, 8) for name in "qkvo"}
SHAPES |= {f"{LAYER}.mlp.gate_proj": (6, 8), f"{LAYER}.mlp.up_proj": (6, 8), f"{LAYER}.mlp.down_proj": (8, 6)}
HF = {f"{key}.weight": noise(*shape, seed=seed) for seed, (key, shape) in enumerate(SHAPES.items())}
NLP = {key.replace("model.", "llama."): array if "embed" in key else array.T for key, array in HF.items()}
FLEX = sorted(path.stem for path in (DATA / "flex").glob("*.npz") if path.stem != "pf2-sharding")


def llama(folder, arrays=NLP, layout="np", **fields):
    write_checkpoint(folder, arrays, layout=layout)
    (folder / "config.json").write_text(json.dumps(LLAMA | fields))
    return folder


def without(arrays, *names):
    return {key: array for key, array in arrays.items() if not any(name in key for name in names)}


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def stored_dtypes(folder):
    files = folder.glob("*.safetensors")
    return {entry["dtype"] for file in files for _, entry in safetensors.deserialize(file.read_bytes())}


@pytest.fixture(params=["whole", "in windows"])
def _windows(request, monkeypatch):
    if request.param != "whole":
        monkeypatch.setattr(streaming, "BUFFER_BYTES", 24)
        monkeypatch.setattr(streaming, "WINDOW_BYTES", 10)


@pytest.mark.usefixtures("_windows")
def test_tensor_parallel_shards_with_fused_weights_are_joined(tmp_path):
    source = DATA / "training" / "tensor-parallel-v2"
    ucx.export(source, tmp_path / "e", part=("model", "optimizer"))
    assert_same(reference(tmp_path / "e"), dict(np.load(source.with_suffix(".npz"))))
    assert_same(reference(tmp_path / "e", "optimizer"), weights(ucx.load(source, "optimizer")))
    assert main(["verify", str(tmp_path / "e")]) == 0


def test_shards_that_cannot_be_joined_are_refused(tmp_path):
    with pytest.raises(ucx.CheckpointError, match="each rank saved its own shard"):
        ucx.export(DATA / "training" / "tensor-parallel-v1", tmp_path / "e")
    with pytest.raises(ucx.CheckpointError, match="one rank's shards"):
        ucx.export(DATA / "training" / "tensor-parallel-v1" / "model.rank00000.safetensors", tmp_path / "e")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", FLEX)
def test_a_flex_checkpoint_is_exported(tmp_path, name):
    exported = weights(ucx.load(ucx.export(DATA / "flex" / name, tmp_path / "e")))
    expected = np.load(DATA / "flex" / f"{name}.npz")
    assert {key: (array.shape, array.tobytes()) for key, array in exported.items()} == {
        key: (array.shape, array.tobytes()) for key, array in expected.items()
    }


def test_a_trainers_flex_checkpoint_gets_unified_keys_and_says_where_it_looked_for_a_config(tmp_path, caplog):
    source = shutil.copytree(DATA / "flex" / "pf2-sharding", tmp_path / "output" / "checkpoint-2")
    state = weights(ucx.load(source, "optimizer"))
    exported = reference(ucx.export(source / "optimizer_state", tmp_path / "e"), "optimizer")
    assert "model.norm.weight/moment1_0" in exported
    assert sorted(map(np.ndarray.tobytes, exported.values())) == sorted(
        map(np.ndarray.tobytes, state.values())
    )
    for path in source, source / "model_state":
        with pytest.raises(ucx.CheckpointError, match=f"none in {source} or {source.parent}. .*config="):
            ucx.export(path, tmp_path / "hf", "hf")
    assert not (ucx.export(source, tmp_path / "model") / "config.json").exists()
    assert "export it with config=" in caplog.text


@pytest.mark.parametrize("name", ["nlp2-tp", "nlp-bf16h", "nlp2-O2", "nlp2-nomerge", "pf-nohf"])
def test_a_unified_checkpoint_is_exported_with_its_optimizer(tmp_path, name):
    ucx.export(UPSTREAM / name, tmp_path / "e", part=["optimizer", "model"], max_file_size=4000)
    for part in "model", "optimizer":
        assert_same(ucx.load(tmp_path / "e", part), weights(ucx.load(UPSTREAM / name, part)))
    for file in tmp_path.glob("e/*.safetensors"):
        sizes = [len(entry["data"]) for _, entry in safetensors.deserialize(file.read_bytes())]
        assert sum(sizes) <= 4000 or len(sizes) == 1


def test_pickled_weights_of_any_shape_and_dtype_are_exported(tmp_path):
    arrays = {"scalar": noise(), "ids": np.arange(5), "mask": noise(3) > 0, "cube": noise(2, 3, 4)}
    paddle.save({key: paddle.to_tensor(array) for key, array in arrays.items()}, str(tmp_path / "m.pdparams"))
    exported = ucx.export(tmp_path / "m.pdparams", tmp_path / "e", dtype=paddle.float16)
    assert_same(ucx.load(exported), arrays | {key: arrays[key].astype("f2") for key in ("scalar", "cube")})


def test_converted_weights_come_out_as_the_model_holds_them(tmp_path):
    source = DATA / "training" / "layout"
    assert_same(ucx.load(ucx.export(source, tmp_path / "e")), dict(np.load(source.with_suffix(".npz"))))
    assert_same(reference(ucx.export(source, tmp_path / "hf", "hf")), reference(source))


@pytest.mark.usefixtures("_windows")
def test_fused_weights_are_split_by_head(tmp_path):
    q, k, v = (np.hsplit(NLP[f"llama.layers.0.self_attn.{name}_proj.weight"], 2) for name in "qkv")
    gate_up = [NLP[f"llama.layers.0.mlp.{name}_proj.weight"] for name in ("gate", "up")]
    fused = without(NLP, "q_proj", "k_proj", "v_proj", "gate_proj", "up_proj") | {
        "llama.layers.0.self_attn.qkv_proj.weight": np.hstack([q[0], k[0], v[0], q[1], k[1], v[1]]),
        "llama.layers.0.mlp.gate_up_fused_proj.weight": np.hstack(gate_up),
    }
    source = llama(tmp_path / "c", fused, fuse_attention_qkv=True, tensor_parallel_degree=2, seq_length=9)
    assert_same(reference(exported := ucx.export(source, tmp_path / "hf", "hf")), HF)
    assert safetensors.safe_open(exported / "model.safetensors", "np").metadata() == {"format": "pt"}
    assert config_in(exported) == LLAMA | {
        "architectures": ["LlamaForCausalLM"],
        **{"attention_bias": False, "mlp_bias": False, "head_dim": 2},
        **{"rope_theta": 10000.0, "rope_scaling": None, "dtype": "float32", "torch_dtype": "float32"},
    }
    assert_same(reference(kept := ucx.export(source, tmp_path / "paddle")), fused)
    assert config_in(kept) == LLAMA | {"fuse_attention_qkv": True, "seq_length": 9, "dtype": "float32"}


def test_fused_weights_are_split_under_a_config_from_hugging_face_too(tmp_path):
    gate_up = np.vstack([HF[f"{LAYER}.mlp.{name}_proj.weight"] for name in ("gate", "up")])
    fused = without(HF, "gate_proj", "up_proj") | {f"{LAYER}.mlp.up_gate_proj.weight": gate_up.T}
    assert_same(reference(ucx.export(llama(tmp_path / "c", fused, "pt"), tmp_path / "e", "hf")), HF)


@pytest.mark.parametrize("declared", [True, False])
def test_a_hugging_face_folder_becomes_paddlenlps(tmp_path, declared):
    source = llama(tmp_path / "c", HF | {f"{LAYER}.self_attn.rotary_emb.inv_freq": noise(1)}, "pt")
    if not declared:
        save_file(reference(source), next(source.glob("*.safetensors")))
    assert_same(reference(ucx.export(source, tmp_path / "e")), NLP)


def test_an_unknown_family_keeps_its_layout_or_is_refused(tmp_path, caplog):
    theirs = llama(tmp_path / "theirs", HF, "pt", model_type="gemma", torch_dtype="float32")
    exported = ucx.export(theirs, tmp_path / "e", "hf", "bfloat16")
    assert_same(reference(exported), {key: array.astype("bfloat16") for key, array in HF.items()})
    assert (stored_dtypes(exported), config_in(exported)["torch_dtype"]) == ({"BF16"}, "bfloat16")
    ours = llama(tmp_path / "ours", model_type="gemma", paddleformers_version="1.2.0")
    for source, layout in (theirs, "paddle"), (ours, "hf"):
        with pytest.raises(ucx.CheckpointError, match="'gemma' are not known, only those of 'ernie4_5'"):
            ucx.export(source, tmp_path / "other", layout)
    assert_same(reference(ucx.export(ours, exported)), NLP)
    assert "PaddleFormers would transpose them" in caplog.text
    assert not (exported / "config.json").exists()


@pytest.mark.parametrize(
    ("arrays", "fields", "message"),
    [
        (NLP | {"score.weight": noise(8, 2)}, {}, "that model has no 'score.weight'"),
        (without(NLP, "lm_head"), {}, "lacks 'lm_head.weight'"),
        (NLP, {"num_hidden_layers": 2}, "lacks 'llama.layers.1.input_layernorm.weight'"),
        (NLP, {"num_key_value_heads": 4}, r"holds it as \[8, 4\], and by .* it would be \[8, 8\]"),
        (NLP | {"lm_head.weight": np.ones((8, 10), "i1")}, {}, "is I8, and not floating-point"),
        (NLP, {"num_key_value_heads": 3}, "do not divide"),
        (NLP, {"num_hidden_layers": 10**12}, "more layers"),
        (NLP, {"hidden_size": "8"}, "its hidden_size is '8'"),
        (NLP, {"rms_norm_eps": None}, "lacks 'rms_norm_eps'"),
        (NLP, {"alibi": True}, "alibi is True, which has no counterpart"),
        (NLP, {"rope_scaling_type": "other"}, "rope_scaling_type is 'other'"),
        (NLP, {"rope_theta": 1e4, "rope_parameters": {"rope_theta": 5e5}}, "disagree"),
    ],
)
def test_nothing_is_guessed(tmp_path, arrays, fields, message):
    with pytest.raises(ucx.CheckpointError, match=message):
        ucx.export(llama(tmp_path / "c", arrays, **fields), tmp_path / "e", "hf")
    assert not (tmp_path / "e").exists()


def test_what_paddlenlp_would_ignore_is_refused(tmp_path):
    source = llama(tmp_path / "c", HF, "pt", rope_scaling={"rope_type": "yarn", "factor": 4.0})
    with pytest.raises(ucx.CheckpointError, match="no counterpart in PaddleNLP"):
        ucx.export(source, tmp_path / "e")
    exported = ucx.export(source, tmp_path / "e", library="paddleformers")
    assert config_in(exported)["rope_scaling"]["rope_type"] == "yarn"


@pytest.mark.parametrize("head", ["absent", "equal", "other"])
def test_the_tensors_decide_whether_the_head_is_tied(tmp_path, head, caplog):
    heads = {"absent": {}, "equal": {"lm_head.weight": HF["model.embed_tokens.weight"]}}
    arrays = without(NLP, "lm_head") | heads.get(head, {"lm_head.weight": HF["lm_head.weight"]})
    exported = ucx.export(llama(tmp_path / "c", arrays, tie_word_embeddings=True), tmp_path / "e", "hf")
    assert_same(reference(exported), HF if head == "other" else without(HF, "lm_head"))
    assert config_in(exported)["tie_word_embeddings"] == (head != "other") == ("differ" not in caplog.text)


def test_a_model_is_made_of_its_master_weights(tmp_path):
    full = without(NLP, "lm_head") | {"lm_head.weight": NLP["llama.embed_tokens.weight"]}
    rounded = {key: array.astype("bfloat16") for key, array in full.items()}
    source = llama(tmp_path / "c", rounded, tie_word_embeddings=True)
    write_checkpoint(source, without(full, "embed_tokens", "llama.norm"), part="master_weights")
    expected = without(HF, "lm_head") | {"model.norm.weight": rounded["llama.norm.weight"]}
    assert_same(reference(ucx.export(source, tmp_path / "e", "hf", from_master_weights=True)), expected)
    assert stored_dtypes(ucx.export(source, tmp_path / "e")) == {"U16"}
    with pytest.raises(ucx.CheckpointError, match="from_master_weights=True"):
        ucx.export(source, tmp_path / "e", "hf", part="master_weights")


def test_pickled_master_weights_are_found_by_their_parameters_names(tmp_path):
    train(model := build(0), optimizer := adamw(model), 1)
    full, state = weights(model), optimizer.state_dict()
    state["master_weights"] = {parameter.name: parameter.clone() for parameter in model.parameters()}
    paddle.save(state, str(tmp_path / "c" / "optimizer.pdopt"))
    paddle.save(model.to(dtype="bfloat16").state_dict(), file := str(tmp_path / "c" / "model_state.pdparams"))
    assert_same(ucx.load(ucx.export(tmp_path / "c", tmp_path / "e", from_master_weights=True)), full)
    paddle.save(build(0).state_dict(), file)
    with pytest.raises(ucx.CheckpointError, match="to which tensors of the model the master weights"):
        ucx.export(tmp_path / "c", tmp_path / "e", from_master_weights=True)


def test_a_cast_follows_the_rules_of_load(tmp_path):
    ucx.export(UPSTREAM / "nlp-base", tmp_path / "e", dtype="bfloat16", part="optimizer")
    assert_same(
        ucx.load(tmp_path / "e", "optimizer"),
        weights(ucx.load(UPSTREAM / "nlp-base", "optimizer", dtype="bfloat16")),
    )
    with pytest.raises(ucx.CheckpointError, match=r"moment2_0: .* to float16 is not safe"):
        ucx.export(UPSTREAM / "nlp-base", tmp_path / "e", dtype=np.float16, part="optimizer")
    with pytest.raises(ucx.CheckpointError, match="too large for float16"):
        ucx.export(
            write_file(tmp_path / "w.safetensors", {"w": noise(3) * 1e9}), tmp_path / "e", dtype="float16"
        )


def test_an_adapter_beside_the_model_is_not_dropped_in_silence(tmp_path, caplog):
    source = llama(tmp_path / "c")
    write_checkpoint(source, adapter := {"llama.o_proj.lora_A": noise(8, 2)}, part="peft_model")
    with pytest.raises(ucx.CheckpointError, match="has an adapter in 'peft_model"):
        ucx.export(source, tmp_path / "e")
    assert_same(reference(ucx.export(source, tmp_path / "e", part=["model", "peft_model"]), "peft"), adapter)
    assert_same(reference(ucx.export(source / "model.safetensors.index.json", tmp_path / "e", "hf")), HF)
    assert "is not a part of the export" in caplog.text


def test_frozen_weights_that_the_checkpoint_lacks_are_mentioned(tmp_path, caplog):
    class Head(paddle.nn.Linear):
        def state_dict(self, *arguments, **named):
            return without(super().state_dict(*arguments, **named), "weight")

    (model := Head(2, 2)).weight.stop_gradient = True
    ucx.save(tmp_path / "c", model)
    assert list(ucx.load(ucx.export(tmp_path / "c", tmp_path / "e"))) == ["bias"]
    assert "leaves out the model's frozen weights" in caplog.text


def test_the_config_and_the_tokenizer_come_from_the_output_folder_or_the_base_model(tmp_path):
    source = llama(tmp_path / "output" / "checkpoint-5")
    (source / "config.json").rename(source.parent / "config.json")
    (source / "generation_config.json").write_text('{"top_k": 1}')
    for name in "sentencepiece.bpe.model", "tokenizer_config.json", "generation_config.json", "train.log":
        (source.parent / name).write_text("{}")
    exported = ucx.export(source, tmp_path / "e", "hf")
    assert {path.name for path in exported.iterdir()} == {
        *("config.json", "generation_config.json", "model.safetensors", "ucx_manifest.json"),
        *("sentencepiece.bpe.model", "tokenizer.model", "tokenizer_config.json"),
    }
    assert (exported / "generation_config.json").read_text() == '{"top_k": 1}'
    (llama(tmp_path / "base", rms_norm_eps=0.5) / "tokenizer.json").write_text("base")
    exported = ucx.export(source, tmp_path / "other", "hf", config=tmp_path / "base")
    assert (config_in(exported)["rms_norm_eps"], (exported / "tokenizer.json").read_text()) == (0.5, "base")


@pytest.fixture
def run_folder(tmp_path):
    train(model := build(0), optimizer := adamw(model), 1)
    for step in 1, 2:
        ucx.save(tmp_path / "output" / f"checkpoint-{step}", model, optimizer)
    return tmp_path / "output"


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("output/checkpoint-1", "holds the source"),
        ("link", "holds the source"),
        ("output", "holds the source"),
        ("output/checkpoint-0", "would look like a checkpoint"),
        ("copy/checkpoint-2", "state of a training run"),
        ("copy", "folder of checkpoints"),
        ("upstream", "state of a training run"),
    ],
)
def test_no_checkpoint_is_replaced(tmp_path, run_folder, target, message):
    (tmp_path / "link").symlink_to(run_folder / "checkpoint-1")
    shutil.copytree(run_folder, tmp_path / "copy")
    shutil.copytree(UPSTREAM / "nlp-base", tmp_path / "upstream")
    before = contents(tmp_path)
    with pytest.raises(ucx.CheckpointError, match=message):
        ucx.export(run_folder / "checkpoint-1", tmp_path / target, overwrite=True)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("checkpoint-1/optimizer_state", "a part of the checkpoint"),
        ("checkpoint-1/ema_state", "a part of the checkpoint"),
        ("checkpoint-2/model_state", "a part of the checkpoint"),
        ("checkpoint-3", "would look like a checkpoint"),
    ],
)
def test_no_part_of_a_flex_checkpoint_is_replaced(tmp_path, target, message):
    for step in 1, 2:
        shutil.copytree(DATA / "flex" / "pf2-sharding", tmp_path / f"checkpoint-{step}")
    (tmp_path / "checkpoint-2" / "trainer_state.json").write_text("{}")
    before, source = contents(tmp_path), tmp_path / "checkpoint-1"
    for path in source, source / "model_state":
        with pytest.raises(ucx.CheckpointError, match=message):
            ucx.export(path, tmp_path / target, overwrite=True)
    assert contents(tmp_path) == before
    assert_same(ucx.load(ucx.export(source, source / "export")), weights(ucx.load(source)))


def test_the_files_of_an_earlier_model_are_named(tmp_path, caplog):
    (llama(tmp_path / "old") / "tokenizer.json").write_text("old")
    for _ in range(2):
        ucx.export(tmp_path / "old", tmp_path / "e", "hf")
    assert not caplog.text
    (llama(tmp_path / "new") / "tokenizer.model").write_text("new")
    ucx.export(tmp_path / "new", tmp_path / "e", "hf")
    assert "still has 'tokenizer.json' from before" in caplog.text


def test_an_export_among_checkpoints_abandons_none(tmp_path, run_folder):
    ucx.export(llama(tmp_path / "c"), run_folder / "checkpoint-0")
    assert ucx.latest(run_folder) == run_folder / "checkpoint-2"


def test_foreign_weights_go_only_with_overwrite_and_other_files_stay(tmp_path):
    target = write_checkpoint(tmp_path / "e", {"w": noise(2)})
    (target / "notes.txt").write_text("mine")
    with pytest.raises(ucx.CheckpointError, match="did not save"):
        ucx.export(source := llama(tmp_path / "c"), target)
    assert_same(reference(ucx.export(source, target, overwrite=True)), NLP)
    assert (target / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("fault", ["checksum", "No space"])
def test_a_failure_leaves_the_earlier_export(tmp_path, monkeypatch, fault):
    ucx.save(tmp_path / "c", {"a": paddle.ones([1 << 19]), "b": paddle.ones([1 << 19])})
    ucx.export(llama(tmp_path / "old"), tmp_path / "out" / "e")
    before = contents(tmp_path / "out")

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    if fault == "checksum":
        flip_bit(next(tmp_path.glob("c/model-*")), 8 * 3_500_000)
    else:
        monkeypatch.setattr(stream_writer, "_write", full)
    with pytest.raises(ucx.CheckpointError, match=fault):
        ucx.export(tmp_path / "c", tmp_path / "out" / "e", max_file_size="2MiB")
    assert contents(tmp_path / "out") == before


@pytest.mark.parametrize(
    "options",
    [
        *({"layout": "torch"}, {"dtype": "int8"}, {"part": "ema"}, {"part": []}, {"threads": 0}),
        *({"max_file_size": "big"}, {"max_file_size": 0}, {"library": "torch"}, {"config": {}}),
    ],
    ids=str,
)
def test_a_bad_argument_is_named(tmp_path, options):
    with pytest.raises(ucx.CheckpointError) as raised:
        ucx.export(UPSTREAM / "nlp-base", tmp_path / "e", **options)
    assert [raised.value.subject] == list(options)


def test_no_tensor_is_held_whole(tmp_path, monkeypatch):
    head = np.arange(8 << 21, dtype="f4").reshape(8, -1)
    arrays = NLP | {"lm_head.weight": head, "llama.embed_tokens.weight": head.reshape(-1, 8)}
    source = llama(tmp_path / "c", arrays, vocab_size=head.shape[1])
    monkeypatch.setattr(streaming, "BUFFER_BYTES", 4 << 20)
    tracemalloc.start()
    try:
        ucx.export(source, tmp_path / "e", "hf", threads=1)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < head.nbytes * 2 / 3
    assert np.array_equal(reference(tmp_path / "e")["lm_head.weight"], head.T)


def test_the_command_needs_no_paddle_and_draws_a_bar(tmp_path):
    source = UPSTREAM / "nlp2-tp"
    options = "--layout", "hf", "--dtype", "float16", "--json", "--progress"
    done = python(*without_paddle("export", source, tmp_path / "e", *options))
    assert "Exporting: 100%" in done.stderr
    assert json.loads(done.stdout)["files"].keys() == {"config.json", "model.safetensors"}
    assert_same(
        reference(tmp_path / "e")["lm_head.weight"], reference(source)["lm_head.weight"].T.astype("f2")
    )


def test_the_command_lists_its_files_or_fails_with_status_2(tmp_path, capsys):
    assert main(["export", str(UPSTREAM / "nlp-base"), str(tmp_path / "e"), "--part", "optimizer"]) == 0
    assert "optimizer.safetensors.index.json" in capsys.readouterr().out
    assert main(["export", str(UPSTREAM / "nlp-lora"), str(tmp_path / "e")]) == 2
    assert "peft_model" in capsys.readouterr().err
