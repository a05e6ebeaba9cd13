"""A public checkpoint, from the links of a real hub cache."""

import huggingface_hub
import pytest
from huggingface_hub.errors import LocalEntryNotFoundError
from safetensors.numpy import load_file

import paddle_ucx as ucx
from tests.samples import assert_same


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_gpt2_is_bit_equal_to_safetensors():
    try:
        folder = huggingface_hub.snapshot_download(
            "openai-community/gpt2", allow_patterns="model.safetensors"
        )
    except LocalEntryNotFoundError as error:  # the hub cannot be reached
        pytest.skip(f"the download from Hugging Face failed: {error}")
    expected = load_file(f"{folder}/model.safetensors")
    assert len(expected) == 160
    loaded = ucx.load(folder)
    assert_same(loaded, expected)
    for tensor in loaded.values():
        tensor.zero_()
    ucx.load_into(loaded, folder)
    assert_same(loaded, expected)
