"""Every byte that is read from a committed checkpoint is checked."""

import json
import random

import paddle
import pytest

import paddle_ucx as ucx
from paddle_ucx.checkpoint.formats.headers import read_header
from paddle_ucx.checkpoint.io.checksums import CHUNK_BYTES
from paddle_ucx.cli import main
from tests.samples import INDEX, assert_same, noise
from tests.state.jobs import adamw, build, flip_bit, train

WEIGHTS = "model-00001-of-00001.safetensors"
WIDE = noise(64, 40_000)


@pytest.fixture
def small(tmp_path):
    model = build(1)
    optimizer = adamw(model)
    train(model, optimizer, 2)
    ucx.save(tmp_path / "checkpoint-2", model, optimizer, {"step": 2})
    return tmp_path / "checkpoint-2"


@pytest.fixture
def wide(tmp_path):
    ucx.save(tmp_path / "c", {"w": paddle.to_tensor(WIDE), "tall": paddle.to_tensor(WIDE.reshape(-1, 64))})
    return tmp_path / "c"


def flip_element(folder, key, row, column):
    tensor = read_header(folder / WEIGHTS).tensors[key]
    flip_bit(folder / WEIGHTS, 8 * (tensor.only_chunk.byte_offset + 4 * (row * tensor.shape[1] + column)))


@pytest.mark.parametrize("flips", [5, pytest.param(60, marks=pytest.mark.slow)])
def test_a_flipped_bit_in_any_file_is_refused(small, capsys, flips):
    draws, model = random.Random(0), build(2)
    for path in sorted(small.iterdir()):
        for bit in draws.sample(range(8 * path.stat().st_size), flips):
            flip_bit(path, bit)
            with pytest.raises(ucx.UcxError):
                ucx.resume(small, model, adamw(model))
            assert main(["verify", str(small)]) != 0
            flip_bit(path, bit)
    capsys.readouterr()
    assert main(["verify", str(small)]) == 0
    assert "checksums of 7 files match" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("key", "options"),
    [
        ("w", {}),
        ("w", {"dtype": "float16"}),
        ("w", {"transpose": "w"}),
        ("w", {"slices": {"w": ucx.Slice.row(0, 2)}}),
        ("w", {"slices": {"w": ucx.Slice.column(0, 4)}}),
        ("tall", {"slices": {"tall": ucx.Slice.column(0, 4)}}),
    ],
)
def test_every_way_of_reading_is_checked(wide, key, options):
    clean = ucx.load(wide, keys=key, **options)[key].numpy()
    for row, column in (0, 0), (13, 7), (31, 15):
        flip_element(wide, key, row, column)
        with pytest.raises(ucx.CheckpointError, match=f"{WEIGHTS}.*checksum"):
            ucx.load(wide, keys=key, **options)
        flip_element(wide, key, row, column)
    for path in wide.glob("ucx_*"):
        path.unlink()
    assert_same(ucx.load(wide, keys=key, **options)[key], clean)


def test_a_slice_needs_only_its_own_chunks(wide):
    assert WIDE[32:].nbytes > 2 * CHUNK_BYTES
    flip_element(wide, "w", 50, 0)
    assert_same(ucx.load(wide, keys="w", slices={"w": ucx.Slice.row(0, 2)})["w"], WIDE[:32])
    with pytest.raises(ucx.CheckpointError, match="checksum"):
        ucx.load(wide / WEIGHTS, keys="w", slices={"w": ucx.Slice.row(1, 2)})


def test_verify_names_the_file_and_reads_no_data_when_quick(wide, capsys):
    flip_element(wide, "w", 50, 0)
    assert main(["verify", "--quick", str(wide)]) == 0
    capsys.readouterr()
    assert main(["verify", "--json", str(wide)]) == 1
    [error] = json.loads(capsys.readouterr().out)["manifest"]["errors"]
    assert error["subject"] == str(wide / WEIGHTS)


def test_a_file_from_another_step_is_refused(small, tmp_path):
    ucx.save(tmp_path / "other", build(5))
    (tmp_path / "other" / WEIGHTS).replace(small / WEIGHTS)
    with pytest.raises(ucx.CheckpointError, match="checksum"):
        ucx.load(small)


def test_json_files_that_were_laid_out_again_still_count_as_complete(small):
    for path in small.glob("*.json"):
        text = json.dumps(json.loads(path.read_text()), indent=3).replace("\n", "\r\n")
        path.write_text(text, encoding="utf-8-sig")
    model = build(2)
    assert ucx.latest(small.parent) == small
    assert ucx.resume(small, model, adamw(model)) == {"step": 2}


def test_an_index_that_was_sorted_and_kept_its_size_counts_as_complete(small):
    size = (small / INDEX).stat().st_size
    assert (small / INDEX).write_text(
        json.dumps(json.loads((small / INDEX).read_text()), indent=2, sort_keys=True)
    ) == size
    assert ucx.latest(small.parent) == small
    assert len(ucx.load(small)) == 6


def test_an_index_with_other_values_is_refused(small):
    index = json.loads((small / INDEX).read_text())
    del index["weight_map"]["0.bias"]
    (small / INDEX).write_text(json.dumps(index))
    with pytest.raises(ucx.CheckpointError, match="changed it on purpose"):
        ucx.load(small)
