"""`state=` on several ranks, and at other layouts."""

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.distributed import fleet

import paddle_ucx as ucx
from paddle_ucx.backend import groups
from paddle_ucx.cli import main
from tests.launching import runs_on
from tests.samples import assert_same
from tests.state import layouts
from tests.state.jobs import Average, Holder, adamw, weights
from tests.state.layouts import DATA_PARALLEL, in_one_process, job
from tests.state.test_resharding import Network, gate_up_slices, train

rank = paddle.distributed.get_rank


def flat(state):
    """The tensors of the objects below, by names that do not depend on the layout."""
    followed = {id(weight): key for key, weight in state["named"].followed.items()}
    listed = zip(state["listed"].followed, state["listed"].shadow, strict=True)
    held = {f"listed {followed[id(weight)]}": average for weight, average in listed}
    held |= {f"named {key}": average for key, average in state["named"].shadow.items()}
    held |= {f"arrays {key}": paddle.to_tensor(array) for key, array in state["arrays"].state.items()}
    held |= {f"second {key}": weight for key, weight in state["second"].state_dict().items()}
    moments = state["optimizer"]._accumulators["moment1"]
    held |= {f"moment {key}": moments[weight.name] for key, weight in state["second"].named_parameters()}
    return {key.replace("_layers.", ""): array for key, array in weights(held).items()}


def objects(model, second):
    return {
        "named": Average(dict(model.named_parameters())),
        "listed": Average(model.parameters()),
        "arrays": Holder({key: -array for key, array in weights(model).items()}),
        "second": second,
        "optimizer": adamw(second),
    }


def tensor_parallel_job(seed):
    paddle.seed(seed)
    model, second = Network(), Network(fused=True)
    for network in (model, second) if paddle.distributed.get_world_size() > 1 else ():
        groups.broadcast_from_first_replica(network)
    return model, objects(model, second)


def second_slices():
    return {f"second/{pattern}": shard for pattern, shard in gate_up_slices().items()}


def joined(key, first, second):
    if "gate_up" in key:
        return np.concatenate(
            [
                half
                for pair in zip(*(np.split(part, 2, -1) for part in (first, second)), strict=True)
                for half in pair
            ],
            -1,
        )
    return first if "down.bias" in key else np.concatenate([first, second], -1 if "up." in key else 0)


def join_and_save(folder):
    model, state = tensor_parallel_job(2)
    ucx.resume(folder, model, state=state)
    shards = [np.load(folder.with_name(f"rank{number}.npz")) for number in range(2)]
    assert_same(flat(state), {key: joined(key, shards[0][key], shards[1][key]) for key in shards[0]})
    ucx.save(folder.with_name("joined"), model, state=state)


@runs_on(job("tensor"))
def test_averages_and_a_second_model_resume_at_another_tensor_parallel_degree(tmp_path):
    model, state = tensor_parallel_job(1)
    train(state["second"], state["optimizer"], 3)
    train(model, adamw(model), 3)
    state["named"].update()
    np.savez(tmp_path / f"rank{rank()}", **flat(state))
    ucx.save(tmp_path / "c", model, state=state, slices=second_slices())
    in_one_process(join_and_save, tmp_path / "c")
    resumed, others = tensor_parallel_job(2)
    ucx.resume(tmp_path / "c", resumed, state=others, slices=second_slices())
    assert_same(flat(others), flat(state))
    resumed, others = tensor_parallel_job(3)
    with pytest.warns(RuntimeWarning, match="world size changed"):
        ucx.resume(tmp_path / "joined", resumed, state=others, slices=second_slices())
    assert_same(flat(others), flat(state))


def pipeline_job(seed):
    paddle.seed(seed)
    if paddle.distributed.get_world_size() == 1:
        model, second = (nn.Sequential(*(layer.build_layer() for layer in layouts.stack())) for _ in range(2))
    else:
        model, second = fleet.distributed_model(layouts.network("pipeline")), layouts.network("pipeline")
    return model, objects(model, second)


def merge_and_save(folder):
    model, state = pipeline_job(2)
    ucx.resume(folder, model, optimizer := adamw(model), state=state)
    stages = [dict(np.load(folder.with_name(f"rank{number}.npz"))) for number in range(2)]
    assert_same(flat(state), stages[0] | stages[1])
    assert [weight.optimize_attr["learning_rate"] for weight in model.parameters()].count(0.5) == 2
    ucx.save(folder.with_name("merged"), model, optimizer, state=state)


@runs_on(job("pipeline"))
def test_the_stages_objects_are_joined_and_cut_again(tmp_path):
    model, state = pipeline_job(1)
    optimizer = adamw(model)
    model.parameters()[0].optimize_attr["learning_rate"] = 0.5
    sum(weight.square().sum() for weight in state["second"].parameters()).backward()
    state["optimizer"].step()
    np.savez(tmp_path / f"rank{rank()}", **flat(state))
    ucx.save(tmp_path / "c", model, optimizer, state=state)
    in_one_process(merge_and_save, tmp_path / "c")
    resumed, others = pipeline_job(3)
    others["arrays"] = Holder({key: 0 * array for key, array in others["arrays"].state.items()})
    with pytest.warns(RuntimeWarning, match="world size changed"):
        ucx.resume(tmp_path / "merged", resumed, adamw(resumed), state=others)
    assert_same(flat(others), flat(state))
    assert resumed.parameters()[0].optimize_attr["learning_rate"] == 0.5


def per_rank(number):
    return {
        "same": Holder({"tensor": paddle.ones([1000]), "step": 3} | ({"only": "here"} if number else {})),
        "values": Holder({"seen": [number], "step": 3}),
        "tensors": Holder(paddle.full([2 + number], number)),
    }


def take_rank_0s(folder):
    model, state = nn.Linear(1, 1), {name: Holder() for name in per_rank(0)}
    for name, shown in ("values", r'values\["seen"\]'), ("tensors", "tensors/"):
        with pytest.raises(ucx.CheckpointError, match=rf"different values of .*{shown}.*per_rank_state"):
            ucx.resume(folder, model, state={name: state[name]})
    ucx.resume(folder, model, state={"same": state["same"]})
    assert (state["same"].state["step"], state["same"].state["only"]) == (3, "here")
    ucx.resume(folder, model, state=state, allow="per_rank_state")
    assert (state["values"].state["seen"], state["tensors"].state.tolist()) == ([0], [0, 0])


@runs_on(DATA_PARALLEL)
def test_each_rank_gets_its_own_values_and_replicas_are_written_once(tmp_path):
    paddle.seed(1)
    model, state = nn.Linear(1, 1), {name: Holder() for name in per_rank(0)}
    ucx.save(tmp_path / "c", model, adamw(model), state=per_rank(rank()))
    ucx.resume(tmp_path / "c", model, state=state)
    assert state["values"].state["seen"] == [rank()]
    assert state["tensors"].state.tolist() == [rank()] * (2 + rank())
    assert ("only" in state["same"].state) == bool(rank())
    assert list(ucx.load(tmp_path / "c" / "ucx_state" / "rank00001.safetensors")) == ["tensors/"]
    assert main(["verify", str(tmp_path / "c")]) == 0
    in_one_process(take_rank_0s, tmp_path / "c")


@runs_on(job("sharding"))
def test_a_sharded_optimizer_may_train_another_objects_parameters(tmp_path):
    def build(seed):
        paddle.seed(seed)
        model, head = nn.Linear(4, 8), nn.Linear(8, 4)
        both = fleet.distributed_model(nn.Sequential(model, head))
        return model, fleet.distributed_optimizer(adamw(both)), {"head": head}, both

    model, optimizer, state, both = build(1)
    layouts.train(both, optimizer, 3)
    ucx.save(tmp_path / "c", model, optimizer, state=state)
    expected = layouts.train(both, optimizer, 3)
    model, optimizer, state, both = build(2)
    ucx.resume(tmp_path / "c", model, optimizer, state=state)
    assert layouts.train(both, optimizer, 3) == expected
