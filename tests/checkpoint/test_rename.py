"""`load_into(rename=...)`, and the errors that suggest one."""

import ast
import re

import paddle
import pytest

import paddle_ucx as ucx
from tests.samples import assert_same, noise, write_checkpoint

BODY = ["embed.weight", "layers.0.up.weight", "layers.1.up.weight", "norm.weight"]


def checkpoint(folder, keys):
    arrays = {key: noise(2, 2, seed=seed) for seed, key in enumerate(keys)}
    return write_checkpoint(folder, arrays), list(arrays.values())


def zeros(keys):
    return {key: paddle.zeros([2, 2]) for key in keys}


def prefixed(prefix, keys=BODY):
    return [prefix + key for key in keys]


@pytest.mark.parametrize(
    ("stored", "wanted", "hint"),
    [
        ([*prefixed("model."), "head.weight"], [*prefixed("llama."), "head.weight"], {"model.": "llama."}),
        (prefixed("_layers."), BODY, {"_layers.": ""}),
        (BODY, prefixed("backbone."), {"": "backbone."}),
        ([*BODY, "head.weight"], [*prefixed("m."), "head.weight"], {"": "m.", "head.": "head."}),
        (
            prefixed("a.") + prefixed("b.", ["x.bias"]),
            [*prefixed("c."), "d.x.bias"],
            {"a.": "c.", "b.": "d."},
        ),
    ],
)
def test_the_error_gives_a_rename_that_fits(tmp_path, stored, wanted, hint):
    folder, arrays = checkpoint(tmp_path, stored)
    target = zeros(wanted)
    with pytest.raises(ucx.CheckpointError, match="rename=") as error:
        ucx.load_into(target, folder)
    assert ast.literal_eval(re.search(r"rename=(\{.*\})", error.value.remedy)[1]) == hint
    ucx.load_into(target, folder, rename=hint)
    assert_same(target, dict(zip(wanted, arrays, strict=True)))


def test_a_load_that_is_not_strict_gets_the_hint_too(tmp_path):
    with pytest.raises(ucx.CheckpointError, match=r"nothing would be loaded.*rename=\{'model\.': ''\}"):
        ucx.load_into(zeros(BODY[:2]), checkpoint(tmp_path, prefixed("model."))[0], strict=False)


@pytest.mark.parametrize("wanted", [["embed.weight", "layers.7.up.weight"], ["other.bias"], BODY[:2]])
def test_other_differences_get_no_hint(tmp_path, wanted):
    with pytest.raises(ucx.CheckpointError) as error:
        ucx.load_into(zeros(wanted), checkpoint(tmp_path, BODY)[0])
    assert "rename={" not in str(error.value)


def test_a_function_renames_and_leaves_out_and_other_arguments_take_the_new_keys(tmp_path):
    folder, arrays = checkpoint(tmp_path, BODY)
    target = {"EMBED.WEIGHT": paddle.zeros([1, 2])}
    report = ucx.load_into(
        target,
        folder,
        rename=lambda key: key.upper() if "embed" in key else None,
        slices={"EMBED.*": ucx.Slice.row(1, 2)},
    )
    assert (report.loaded_keys, report.unexpected_keys) == (["EMBED.WEIGHT"], [])
    assert_same(target["EMBED.WEIGHT"], arrays[0][1:])


@pytest.mark.parametrize(
    ("rename", "cause"),
    [
        ({"modle.": ""}, "no key starts with 'modle.'"),
        ({"layers.0.": "layers.1."}, "for both 'layers.0.up.weight' and 'layers.1.up.weight'"),
        ("model.", "no dict of strings"),
        ({"embed.": None}, "no dict of strings"),
        (len, "it gives 12 for 'embed.weight'"),
    ],
)
def test_a_bad_rename_changes_nothing(tmp_path, rename, cause):
    target = zeros(BODY)
    with pytest.raises(ucx.CheckpointError, match=cause):
        ucx.load_into(target, checkpoint(tmp_path, BODY)[0], rename=rename)
    assert not any(tensor.any() for tensor in map(paddle.Tensor.numpy, target.values()))
