"""What a Layer adds to a dict of tensors: types that decide transposes, hooks, and autograd."""

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.amp.auto_cast import StateDictHook
from paddle.incubate.nn import FusedLinear

import paddle_ucx as ucx
from tests.samples import assert_same, noise, write_file


class Square(nn.Layer):
    """Shapes cannot tell which of these is transposed."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(6, 6)
        self.linear = nn.Linear(6, 6, bias_attr=False)
        self.fused = FusedLinear(6, 6, bias_attr=False)
        self.out_in = FusedLinear(6, 6, bias_attr=False, transpose_weight=True)


STORED = {
    f"{name}.weight": noise(6, 6, seed=seed)
    for seed, name in enumerate(["embed", "linear", "fused", "out_in"])
}


def with_transposed(*names):
    return {key: array.T if key.split(".")[0] in names else array for key, array in STORED.items()}


@pytest.mark.parametrize(
    ("layout", "transpose", "transposed"),
    [
        ("np", None, []),
        ("pt", None, ["linear", "fused"]),
        ("pt", False, []),
        ("np", True, ["linear", "fused"]),
        ("np", "embed.*", ["embed"]),
    ],
)
def test_metadata_and_type_decide_a_transpose(tmp_path, layout, transpose, transposed):
    model = Square()
    ucx.load_into(model, write_file(tmp_path / "w", STORED, layout), transpose=transpose)
    assert_same(model.state_dict(), with_transposed(*transposed))


def test_a_models_own_list_of_transposed_layers_outranks_their_types(tmp_path):
    class Declaring(Square):
        transpose_weight_keys = ("embed", "lin.ar")

    model = Declaring()
    ucx.load_into(model, write_file(tmp_path / "w", STORED, "pt"))
    assert_same(model.state_dict(), with_transposed("embed", "linear"))


def test_without_layers_a_torch_file_loads_as_stored_unless_that_is_a_guess(tmp_path):
    path = write_file(tmp_path / "w", STORED, "pt")
    plain = {key: paddle.zeros([6, 6]) for key in STORED}
    ucx.load_into(plain, path)
    assert_same(plain, STORED)
    assert_same(ucx.load(path), STORED)
    with pytest.raises(ucx.CheckpointError, match="Pass the Layer itself"):
        ucx.load_into(Square().state_dict(), path)


def test_a_slice_is_of_the_weight_as_the_layer_holds_it(tmp_path):
    layer, stored = nn.Linear(700, 600, bias_attr=False), noise(1200, 700)
    ucx.load_into(
        layer, write_file(tmp_path / "w", {"weight": stored}, "pt"), slices={"*": ucx.Slice.column(1, 2)}
    )
    assert_same(layer.weight, stored.T[:, 600:])


@pytest.mark.parametrize("wrap", [lambda layer: layer, paddle.DataParallel])
@pytest.mark.filterwarnings("ignore:The program will return to single-card")
def test_amps_state_dict_hook_does_not_divert_the_load(tmp_path, wrap):
    layer = nn.Linear(2, 3, bias_attr=False)
    layer.register_state_dict_hook(StateDictHook("float64"))  # as amp.decorate(save_dtype=) does off the CPU
    assert layer.state_dict()["weight"] is not layer.weight
    ucx.load_into(wrap(layer), write_file(tmp_path / "w", {"weight": np.full((2, 3), 7.0)}))
    assert (layer.weight.numpy() == 7).all()


def test_a_state_dict_of_copies_is_refused(tmp_path):
    class Copying(nn.Linear):
        def state_dict(self):
            return {"weight": self.weight.clone(), "bias": self.bias.detach()}

    with pytest.raises(ucx.CheckpointError, match="returns copies for 'weight', which no load"):
        ucx.load_into(Copying(2, 2), write_file(tmp_path / "w", {"weight": noise(2, 2), "bias": noise(2)}))


@pytest.mark.parametrize("kind", ["lora", "lokr"])
def test_an_adapter_need_not_hold_the_base_but_must_hold_itself(tmp_path, kind):
    adapter = {f"q.{kind}_A": noise(2), f"q.{kind}_B": noise(2)}
    target = {key: paddle.zeros([2]) for key in ("q.weight", *adapter)}
    write_file(tmp_path / "peft_model.safetensors", adapter)
    assert ucx.load_into(target, tmp_path, part="peft_model").loaded_keys == list(adapter)
    with pytest.raises(ucx.CheckpointError, match=rf"lacks 'k\.{kind}_A'\."):
        ucx.load_into(target | {f"k.{kind}_A": paddle.zeros([2])}, tmp_path, part="peft_model")


def test_a_backward_pass_across_a_load_fails(tmp_path):
    layer = nn.Linear(2, 2, bias_attr=False)
    loss = layer(paddle.to_tensor([[1.0, 2.0]], stop_gradient=False)).sum()
    ucx.load_into(layer, write_file(tmp_path / "w", {"weight": noise(2, 2)}))
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_an_optimizer_is_not_a_target(tmp_path):
    optimizer = paddle.optimizer.SGD(parameters=Square().parameters())
    with pytest.raises(ucx.CheckpointError, match="a SGD cannot be loaded into"):
        ucx.load_into(optimizer, write_file(tmp_path / "w", STORED))
