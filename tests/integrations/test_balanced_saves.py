"""What replicas have written together stays readable by the library's own loaders."""

from importlib import import_module
from unittest import mock

import paddle
import pytest

import paddle_ucx as ucx
from paddle_ucx.checkpoint.io import stream_writer
from paddle_ucx.distributed.coordinator import current_coordinator
from paddle_ucx.state import part_writer
from paddle_ucx.storage import shared_files
from tests.integrations import layouts
from tests.integrations.runs import FORMERS, LIBRARY, SHAPE, models
from tests.launching import runs_on
from tests.samples import assert_same
from tests.state.jobs import weights

# The functions that a trainer in one process calls. They read only the first file of each part.
single_card = import_module(f"{LIBRARY}.trainer.unified_checkpoint.load_save_single_card")

WIDE = SHAPE | {"vocab_size": 2048, "hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 2}
GROUPED = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64, "pad_token_id": 0}

pytestmark = runs_on(layouts.MAIN)


def build(seed, family="Llama", **options):
    paddle.seed(seed)
    return getattr(models, f"{family}ForCausalLM")(getattr(models, f"{family}Config")(**WIDE | options))


def save_and_count(folder, *state):
    """Returns the busiest rank's share of the bytes."""
    with mock.patch.object(stream_writer, "_write", wraps=stream_writer._write) as write:
        ucx.save(folder, *state)
    written = sum(len(view) for call in write.call_args_list for view in call.args[2])
    by_rank = current_coordinator().all_gather("test", written)
    return max(by_rank) / sum(by_rank)


@pytest.mark.parametrize(("shares_files", "busiest"), [(True, 0.55), (False, 0.67)], ids=["disk", "mount"])
def test_a_trainer_in_one_process_finds_every_tensor(tmp_path, shares_files, busiest):
    optimizer = paddle.optimizer.AdamW(parameters=(model := build(1)).parameters())
    sum(parameter.square().sum() for parameter in model.parameters()).backward()
    optimizer.step()
    optimizer.clear_grad()
    with mock.patch.object(shared_files, "can_share", return_value=shares_files):
        assert save_and_count(tmp_path / "c", model, optimizer) <= busiest
    options = {"convert_from_hf": True} if FORMERS else {}
    single_card.load_single_card_checkpoint(loaded := build(2), str(tmp_path / "c"), **options)
    assert_same(loaded.state_dict(), weights(model))
    empty = paddle.optimizer.AdamW(parameters=model.parameters())
    moments = single_card.load_single_card_optimizer(model, empty, str(tmp_path / "c"))
    assert_same({key: moments[key] for key in optimizer.state_dict()}, weights(optimizer.state_dict()))


@pytest.mark.parametrize("shares_files", [True, False], ids=["disk", "object_store"])
@pytest.mark.parametrize(
    ("family", "options"),
    [("Llama", {"tie_word_embeddings": True}), *[("Ernie4_5", GROUPED), ("Phi3", GROUPED)] * FORMERS],
)
def test_from_pretrained_reads_tied_and_converted_weights(tmp_path, shares_files, family, options):
    model = build(1, family, **options)
    with mock.patch.object(part_writer, "_rules_for", return_value=part_writer.Rules(shares_files)):
        assert save_and_count(tmp_path / "c", model) <= 0.6
    assert len(list(tmp_path.glob("c/model-*"))) == (1 if shares_files else 2)
    assert_same(ucx.load(tmp_path / "c"), weights(model))
    assert_same(type(model).from_pretrained(str(tmp_path / "c")).state_dict(), weights(model))
