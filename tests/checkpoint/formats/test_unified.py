"""Checkpoints written by PaddleNLP and PaddleFormers."""

import shutil

import numpy as np
import pytest

import paddle_ucx as ucx
from paddle_ucx.checkpoint.formats.part_names import PARTS
from tests.samples import UPSTREAM, assert_same, reference, values, write_file

ALL_PARTS = [
    (folder.name, part)
    for folder in sorted(UPSTREAM.iterdir())
    for part in PARTS
    if any(folder.glob(f"{part}*.json"))
    if any(folder.glob(f"{part}*.safetensors"))
]
QUANTISED = [(name, part) for name, part in ALL_PARTS if part == "optimizer" and name.endswith(("O1", "O2"))]


@pytest.mark.parametrize(("name", "part"), [case for case in ALL_PARTS if case not in QUANTISED])
def test_every_part_equals_safetensors(name, part):
    assert_same(ucx.load(UPSTREAM / name, part), reference(UPSTREAM / name, part))


def test_the_samples_are_all_there():
    assert (len(ALL_PARTS), len(QUANTISED)) == (30, 3)


@pytest.mark.parametrize("name", [name for name, _ in QUANTISED])
def test_a_quantized_optimizer_has_float_moments_and_no_scales(name):
    state = ucx.load(UPSTREAM / name, "optimizer")
    parameters = {key.split("/")[0] for key in reference(UPSTREAM / name, "optimizer")}
    kinds = ("moment1_0", "moment2_0", "beta1_pow_acc_0", "beta2_pow_acc_0")
    assert set(state) == {f"{parameter}/{kind}" for parameter in parameters for kind in kinds}
    assert {values(tensor).dtype.name for tensor in state.values()} == {"float32"}


def test_o1_moments_are_within_a_step_of_the_unquantized_run():
    exact, restored = (
        reference(UPSTREAM / "nlp2-dp", "optimizer"),
        ucx.load(UPSTREAM / "nlp2-O1", "optimizer"),
    )
    for key in exact:
        original, loaded, levels = exact[key], values(restored[key]), 127
        if key.endswith("moment2_0"):
            original, loaded, levels = 1 / (np.sqrt(original) + 1e-8), 1 / (np.sqrt(loaded) + 1e-8), 255
        assert np.abs(loaded - original).max() <= 0.51 * np.abs(original).max() / levels, key


def test_a_cast_does_not_ruin_adams_state():
    stored = reference(UPSTREAM / "nlp-base", "optimizer")
    expected = {key: array if "pow_acc" in key else array.astype("bfloat16") for key, array in stored.items()}
    assert_same(ucx.load(UPSTREAM / "nlp-base", "optimizer", dtype="bfloat16"), expected)
    with pytest.raises(ucx.CheckpointError, match=r"moment2_0: .*float16 is not safe"):
        ucx.load(UPSTREAM / "nlp-base", "optimizer", dtype="float16")


def test_o2_codes_have_their_worked_values(tmp_path):
    packed = np.zeros((64, 1), "i1")
    packed[0], packed[32] = 0x7F, -0x70  # codes (7, 15) and (-7, 0)
    column = lambda *numbers: np.array(numbers, "f4")[:, None]  # noqa: E731
    path = write_file(
        tmp_path / "optimizer.safetensors",
        {
            "w/moment2_0": packed,
            "w/moment1_0@scales": column(3, 5),
            "w/moment2_0@min_scales": column(1, 4),
            "w/moment2_0@max_scales": column(2, 8),
        },
    )
    state = ucx.load(path)
    assert state["w/moment1_0"].numpy()[[0, 1, 32], 0].tolist() == [3, 0, -5]
    assert state["w/moment2_0"].numpy()[[0, 1, 32], 0].tolist() == pytest.approx([1 / 4, 1, 1 / 16], 1e-6)


@pytest.mark.parametrize("name", ["nlp2-O1", "nlp2-O2", "nlp2-tp"])
@pytest.mark.parametrize("rank", range(4))
def test_a_parameters_slice_applies_to_its_moments(name, rank):
    slices = {
        "*.up_proj.*": ucx.Slice.column(rank, 4),
        "*.down_proj.*": ucx.Slice.column(rank, 4),
        "qwen2.layers.0.mlp.down_proj.weight": ucx.Slice.row(rank, 4),  # the exact name wins
    }
    expected = {key: values(tensor) for key, tensor in ucx.load(UPSTREAM / name, "optimizer").items()}
    for key in expected:
        if "moment" in key and ("up_proj" in key or "down_proj" in key):
            expected[key] = np.split(expected[key], 4, axis=int("up_proj" in key))[rank]
    assert_same(ucx.load(UPSTREAM / name, "optimizer", slices=slices), expected)


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("nlp2-sh1", "optimizer.safetensors.index.json"),
        ("nlp2-nomerge", "optimizer.safetensors.index.json"),
        ("nlp2-O2", "optimizer-00001-of-00001.safetensors"),
    ],
)
def test_an_index_or_a_file_names_its_own_part(name, file):
    expected = {key: values(tensor) for key, tensor in ucx.load(UPSTREAM / name, "optimizer").items()}
    assert_same(ucx.load(str(UPSTREAM / name / file)), expected)


@pytest.mark.parametrize("lost", ["moment1_0@scales", "moment2_0@max_scales", "moment2_0"])
def test_codes_are_never_returned_as_moments(tmp_path, lost):
    arrays = reference(UPSTREAM / "nlp2-O1", "optimizer")
    del arrays[f"qwen2.norm.weight/{lost}"]
    with pytest.raises(ucx.CheckpointError, match=r"qwen2\.norm\.weight.*(absent|incomplete)"):
        ucx.load(write_file(tmp_path / "optimizer.safetensors", arrays))


@pytest.mark.parametrize(
    ("suffixes", "cause"),
    [
        (["shard00"], r"shard01\.safetensors: the file is missing"),
        (["shard00", "shard02"], r"shard01\.safetensors: the file is missing"),
        (["pp00_shard00", "pp01_shard01"], r"pp00_shard01\.safetensors: the file is missing"),
        (["shard00", "pp01"], "mixes different parallel layouts"),
        (["tp00", "tp01"], "tensor-parallel rank saved its own slices. Name one rank's file"),
        (["shard00", "shard01", "shard02"], "several ranks saved"),
    ],
)
def test_unmerged_files_that_make_no_whole_are_refused(tmp_path, suffixes, cause):
    for number, suffix in enumerate(suffixes):
        source = UPSTREAM / "nlp2-nomerge" / f"optimizer.shard0{number % 2}.safetensors"
        shutil.copy(source, tmp_path / f"optimizer.{suffix}.safetensors")
    with pytest.raises(ucx.CheckpointError, match=cause):
        ucx.load(tmp_path, "optimizer")
    assert len(ucx.load(tmp_path / f"optimizer.{suffixes[0]}.safetensors")) == 28
