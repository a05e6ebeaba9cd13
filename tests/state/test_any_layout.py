"""Resuming at another layout: sharding, `split_param`, experts and meshes, on real ranks."""

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle import nn

import paddle_ucx as ucx
from paddle_ucx.backend import optimizers
from paddle_ucx.cli import main
from paddle_ucx.distributed.coordinator import current_coordinator
from tests.launching import runs_on
from tests.samples import DATA, assert_same, noise, values
from tests.state import cut_models
from tests.state.cut_models import build, slices, train, whole_kind
from tests.state.jobs import Average, Holder, weights
from tests.state.layouts import DATA_PARALLEL, in_one_process, job

pytestmark = pytest.mark.filterwarnings("ignore:.*(world size|topology|device kind) changed")

SPLIT_PARAM, ON_MLUS = job("split_param"), job("sharding", mlu=True)
FOUR = job("data", ranks=4)


def stored(folder):
    parts = "model", "optimizer", *["master_weights"] * any(folder.glob("master_weights*"))
    return {part: weights(ucx.load(folder, part, device="cpu")) for part in parts}


def assert_continues(source, kind, target, losses, dtype="float32"):
    """What the job holds after the resume, saved again, is the source bit for bit."""
    model, optimizer = build(kind, seed=5, dtype=dtype)
    ucx.resume(source, model, optimizer, slices=slices(kind))
    ucx.save(target, model, optimizer, slices=slices(kind))
    assert_same(stored(target), stored(source))
    np.testing.assert_allclose(train(model, optimizer, 3), losses, 1e-5 if dtype == "float32" else 1e-2)


def continue_alone(folder, kind, losses, dtype):
    assert_continues(folder, whole_kind(kind), folder.with_name("alone"), losses, dtype)


def assert_moves(kind, folder, dtype="float32"):
    """From one process to this layout and back. An uncut twin says what is right."""
    twin, optimizer = build(whole_kind(kind), dtype=dtype)
    train(twin, optimizer, 2)
    ucx.save(folder / "start", twin, optimizer)
    expected = train(twin, optimizer, 6)
    assert_continues(folder / "start", kind, folder / "moved", expected[:3], dtype)

    model, optimizer = build(kind, dtype=dtype)
    ucx.resume(folder / "moved", model, optimizer, slices=slices(kind))
    train(model, optimizer, 3)
    ucx.save(folder / "cut", model, optimizer, slices=slices(kind))
    assert main(["verify", str(folder / "cut")]) == 0
    uninterrupted = train(model, optimizer, 3)
    np.testing.assert_allclose(uninterrupted, expected[3:], 1e-5 if dtype == "float32" else 1e-2)
    in_one_process(continue_alone, folder / "cut", kind, uninterrupted, dtype)
    return folder / "cut", uninterrupted


@runs_on(SPLIT_PARAM, slow=[job("split_param", ranks=4, replicas=2), job("split_param", ranks=4, tensor=2)])
def test_split_param_moves(tmp_path):
    folder, losses = assert_moves("fleet", tmp_path)
    assert "optimizer.rank00001.safetensors" in {path.name for path in folder.iterdir()}
    if not cut_models.tensor_group():  # the same topology, and another cut
        assert_continues(folder, "whole", tmp_path / "replicas", losses)


@runs_on(ON_MLUS)
def test_stage_3_moves_also_to_stage_2_on_the_same_ranks(tmp_path):
    folder, losses = assert_moves("p_g_os", tmp_path)
    assert_continues(folder, "os_g", tmp_path / "stage 2", losses)
    assert_continues(tmp_path / "stage 2", "p_g_os", tmp_path / "stage 3", losses)


@runs_on(slow=[ON_MLUS])
def test_stage_3_moves_with_master_weights(tmp_path):
    folder, _ = assert_moves("p_g_os", tmp_path, "float16")
    assert stored(folder)["master_weights"]["gate_up.weight"].shape == (6, 72)


@runs_on(DATA_PARALLEL)
def test_experts_move(tmp_path):
    folder, _ = assert_moves("experts", tmp_path)
    assert "0.experts.3.0.weight" in ucx.load(folder)
    model = build("experts", seed=9)[0]
    ucx.load_into(model, folder)
    expected = ucx.load(folder)[f"0.experts.{2 * dist.get_rank() + 1}.0.weight"]
    assert_same(model[0].experts[1][0].weight, values(expected))


@runs_on(DATA_PARALLEL, slow=[FOUR])
def test_auto_parallel_tensors_move(tmp_path):
    assert_moves("mesh", tmp_path)


@runs_on(DATA_PARALLEL)
def test_an_auto_parallel_optimizer_with_sharding_moves(tmp_path):
    folder, _ = assert_moves("mesh with sharding", tmp_path)
    model, optimizer = build("mesh with sharding")
    ucx.resume(folder, model, optimizer)
    moment = optimizer._accumulators["moment1"][model.gate_up.weight.name]
    assert moment._local_value().shape == [3, 72]


@runs_on(slow=[job("split_param", ranks=3)])
def test_split_param_2_resumes_at_3(tmp_path):
    assert_sample_continues("split-param-v3", "fleet", tmp_path)


@runs_on(slow=[job("sharding", ranks=3, mlu=True)])
def test_stage_3_on_2_resumes_at_3(tmp_path):
    assert_sample_continues("stage-3-v3", "p_g_os", tmp_path)


@runs_on(slow=[job("tensor", ranks=4)])
@pytest.mark.parametrize("sample", ["split-param-v3", "stage-3-v3"])
def test_flat_shards_resume_as_fused_tensor_parallel_ones(tmp_path, sample):
    assert_sample_continues(sample, "fleet", tmp_path)


@pytest.mark.parametrize("sample", ["split-param-v3", "stage-3-v3"])
def test_flat_samples_resume_in_one_process(tmp_path, sample):
    assert_sample_continues(sample, "whole", tmp_path)


def assert_sample_continues(name, kind, folder):
    sample = DATA / "training" / name
    assert_continues(sample, kind, folder / "again", ucx.resume(sample, build("whole")[0]))


def assert_old_sample_resumes(name, kind):
    """Version 2 does not say how these join, and counts each rank's experts from 0."""
    model, optimizer = build(kind, seed=5)
    losses = ucx.resume(DATA / "training" / name, model, optimizer)
    np.testing.assert_allclose(train(model, optimizer, 3), losses, 1e-5)


@runs_on(SPLIT_PARAM)
def test_split_param_of_version_2_resumes_at_its_layout():
    assert_old_sample_resumes("split-param-v2", "fleet")


@runs_on(ON_MLUS)
def test_stage_3_of_version_2_resumes_at_its_layout():
    assert_old_sample_resumes("stage-3-v2", "p_g_os")


@runs_on(DATA_PARALLEL)
def test_experts_of_version_2_resume_at_their_layout():
    assert_old_sample_resumes("experts-v2", "experts")


@pytest.mark.parametrize(("name", "kind"), [("split-param-v2", "whole"), ("experts-v2", "all experts")])
def test_version_2_is_refused_by_name_at_another_layout(name, kind):
    with pytest.raises(ucx.CheckpointError, match=r"tensors '.*weight.* were saved for each rank apart"):
        ucx.resume(DATA / "training" / name, *build(kind))


@runs_on(ON_MLUS)
def test_a_stage_3_rank_reads_only_its_own_bytes(tmp_path):
    whole = build("whole")[0]
    ucx.save(tmp_path / "c", whole)
    model = build("p_g_os", seed=3)[0]
    report = ucx.load_into(model, tmp_path / "c", keys="gate_up.weight")
    assert sum(current_coordinator().all_gather("test", report.bytes_read)) == 6 * 72 * 4
    ucx.load_into(model, tmp_path / "c")
    model.get_all_parameters()
    assert_same(model.state_dict(), weights(whole))


def average_alone(folder):
    model, optimizer = build("whole", seed=5)
    average = Average(dict(model.state_dict()))
    ucx.resume(folder, model, optimizer, state={"average": average})
    assert_same(average.shadow, weights(ucx.load(folder)))


@runs_on(ON_MLUS)
def test_copies_of_stage_3_shards_move(tmp_path):
    model, optimizer = build("p_g_os")
    train(model, optimizer, 1)
    shards = {key: getattr(weight, "fw_storage", weight) for key, weight in model.state_dict().items()}
    ucx.save(tmp_path / "c", model, optimizer, state={"average": Average(shards)})
    in_one_process(average_alone, tmp_path / "c")


def distributed(whole, shape, placements, ranks=None):
    ranks = np.array(ranks or range(dist.get_world_size())).reshape(shape)
    mesh = dist.ProcessMesh(ranks, [*"xy"][: len(shape)])
    return dist.shard_tensor(paddle.to_tensor(whole), mesh, placements)


def placements_for(ranks):
    rows, columns, all_of_it = dist.Shard(0), dist.Shard(1), dist.Replicate()
    line = [([ranks], [rows]), ([ranks], [columns]), ([ranks], [all_of_it])]
    if ranks == 2:
        return [*line, ([2], [rows], [1, 0]), ([1], [all_of_it], [1])]
    swapped = [dist.Shard(0, shard_order=1), dist.Shard(0, shard_order=0)]
    grids = [[rows, columns], [columns, rows], [all_of_it, rows], [rows, rows], swapped]
    return [*line, *(([2, 2], grid) for grid in grids), ([2], [columns], [3, 1])]


@runs_on(DATA_PARALLEL, slow=[FOUR])
@pytest.mark.parametrize("shape", [(8, 8), (7, 11), (10, 3)])
def test_any_placements_resume_as_any_others(tmp_path, shape):
    """Paddle's own `shard_tensor` says what each rank must hold. With (8, 8) the shards' shapes are equal."""
    whole, cuts = noise(*shape), placements_for(dist.get_world_size())
    ucx.save(tmp_path / "c", {str(number): distributed(whole, *cut) for number, cut in enumerate(cuts)})
    assert_same(ucx.load(tmp_path / "c"), {str(number): whole for number in range(len(cuts))})
    for cut in cuts:
        targets = {str(number): distributed(0 * whole, *cut) for number in range(len(cuts))}
        ucx.resume(tmp_path / "c", targets)
        expected = distributed(whole, *cut)
        for target in targets.values() if dist.get_rank() in expected.process_mesh.process_ids else ():
            assert_same(target._local_value(), values(expected._local_value()))


@runs_on(DATA_PARALLEL)
def test_a_split_factor_is_a_fused_weight(tmp_path):
    whole = noise(8, 3)
    ucx.save(tmp_path / "c", {"w": distributed(whole, [2], [dist.Shard(0, split_factor=2)])})
    assert_same(ucx.load(tmp_path / "c")["w"], whole)


@runs_on(DATA_PARALLEL)
def test_an_objects_auto_parallel_tensors_come_back(tmp_path):
    whole, model = noise(7, 3), nn.Linear(2, 2)
    model.set_state_dict({"weight": noise(2, 2)})
    saved = Holder(
        {"live": distributed(whole, [2], [dist.Shard(0)]), "new": distributed(whole, [2], [dist.Shard(0)])}
    )
    ucx.save(tmp_path / "c", model, state={"held": saved})
    holder = Holder({"live": distributed(0 * whole, [2], [dist.Shard(1)])})
    ucx.resume(tmp_path / "c", model, state={"held": holder})
    assert_same(holder.state["live"]._local_value(), np.array_split(whole, 2, 1)[dist.get_rank()].copy())
    assert_same(holder.state["new"], whole)


@runs_on(DATA_PARALLEL)
def test_gradients_on_a_mesh_are_not_dropped_in_silence(tmp_path):
    model, optimizer = build("mesh")
    train(model, optimizer, 1)
    model(paddle.ones([2, 4])).sum().backward()
    ucx.save(tmp_path / "c", model, optimizer)
    with pytest.raises(ucx.CheckpointError, match="between two micro-batches"):
        ucx.resume(tmp_path / "c", *build("mesh"))
    ucx.resume(tmp_path / "c", *build("mesh"), allow=["pending_gradients"])


@runs_on(DATA_PARALLEL)
def test_uneven_slices_are_declared_by_their_sizes(tmp_path):
    whole, rank = noise(7, 3), dist.get_rank()
    shard = {"w": paddle.to_tensor(np.split(whole, [5])[rank])}
    ucx.save(tmp_path / "c", shard, slices={"w": ucx.Slice(0, rank, 2, sizes=[5, 2])})
    assert_same(ucx.load(tmp_path / "c")["w"], whole)
    other = ucx.load(tmp_path / "c", slices={"w": ucx.Slice(1, rank, 2, sizes=[1, 2])})
    assert_same(other["w"], np.split(whole, [1], 1)[rank].copy())


class HeadOnExperts(nn.Layer):
    """Its state dict leaves out the frozen experts."""

    def __init__(self, kind, factor=1):
        super().__init__()
        self.mixture, self.head = build(kind)[0]
        first = dist.get_rank() * len(self.mixture.experts)
        for number, expert in enumerate(self.mixture.experts, first):
            expert[0].weight.set_value(noise(4, 4, seed=number) * (factor if number == 3 else 1))
        for parameter in self.mixture.parameters():
            parameter.stop_gradient = True
        self.mixture.gate.gate.weight.set_value(noise(4, 4))

    def state_dict(self, *arguments, **named):
        return self.head.state_dict(structured_name_prefix="head.")


def frozen_experts_alone(folder):
    ucx.resume(folder, HeadOnExperts("all experts"))
    with pytest.raises(ucx.CheckpointError, match=r"frozen weights: 'mixture.experts.3.0.weight' differ"):
        ucx.resume(folder, HeadOnExperts("all experts", factor=2))


@runs_on(DATA_PARALLEL)
def test_frozen_experts_are_recognized_at_another_layout(tmp_path):
    ucx.save(tmp_path / "c", HeadOnExperts("experts"))
    in_one_process(frozen_experts_alone, tmp_path / "c")


def own_experts(numbers, gaps=False):
    experts = nn.LayerList()
    for number in range(4):
        if number in numbers:
            experts.append(nn.Linear(2, 2, nn.initializer.Constant(number), False))
            experts[-1].weight.no_sync = True
        elif gaps:
            experts.append(None)
    return nn.LayerDict({"experts": experts})


@runs_on(DATA_PARALLEL)
@pytest.mark.parametrize("how", ["gaps", "slices"])
def test_experts_of_ones_own_are_numbered_by_gaps_or_by_slices(tmp_path, how):
    rank = dist.get_rank()
    model = own_experts([2 * rank, 2 * rank + 1], gaps=how == "gaps")
    declared = {"experts": ucx.Slice.row(rank, 2)} if how == "slices" else None
    ucx.save(tmp_path / "c", model, slices=declared)
    assert_same(ucx.load(tmp_path / "c"), weights(own_experts(range(4))))
    expected = weights(model)
    for weight in model.parameters():
        weight.set_value(weight + 9)
    ucx.resume(tmp_path / "c", model, slices=declared)
    assert_same(model.state_dict(), expected)


@runs_on(DATA_PARALLEL)
def test_undeclared_experts_are_never_guessed(tmp_path):
    rank = dist.get_rank()
    model = own_experts([2 * rank, 2 * rank + 1])
    ucx.save(tmp_path / "c", model)
    ucx.resume(tmp_path / "c", resumed := own_experts([0, 1]))
    assert_same(resumed.state_dict(), weights(model))
    with pytest.raises(ucx.CheckpointError, match=r"'experts.0.weight'.*which experts each rank holds"):
        ucx.load(tmp_path / "c")
    ucx.save(tmp_path / "all", weights_as_tensors(own_experts(range(4))))
    with pytest.raises(ucx.CheckpointError, match=r"experts.0.weight: .*which experts each rank holds"):
        ucx.resume(tmp_path / "all", model, allow=["unused_weights"])


def weights_as_tensors(model):
    return {key: paddle.to_tensor(array) for key, array in weights(model).items()}


@runs_on(SPLIT_PARAM)
def test_a_save_finishes_an_overlapped_all_gather(tmp_path):
    twin, plain = build("whole")
    model, optimizer = build("fleet")
    optimizer._set_all_gather_overlap_forward(True, model)
    train(twin, plain, 2)
    train(model, optimizer, 2)
    ucx.save(tmp_path / "c", model, optimizer)
    for key, stored_weight in ucx.load(tmp_path / "c").items():
        np.testing.assert_allclose(stored_weight.numpy(), twin.state_dict()[key].numpy(), atol=1e-6)
    np.testing.assert_allclose(train(model, optimizer, 2), train(twin, plain, 2), 1e-5)


@runs_on(ON_MLUS)
@pytest.mark.parametrize("kind", ["os_g", "p_g_os"])
def test_master_weights_follow_a_load_before_the_first_step_and_not_after(tmp_path, kind):
    ucx.save(tmp_path / "base", build("whole", dtype="float16")[0])
    model, optimizer = build(kind, seed=5, dtype="float16")
    ucx.load_into(model, tmp_path / "base")
    np.testing.assert_allclose(train(model, optimizer, 3), train(*build("whole", dtype="float16"), 3), 1e-2)
    masters = optimizers.unwrapped(optimizer)._master_weights
    trained = weights(masters)
    ucx.load_into(model, tmp_path / "base")
    assert_same(masters, trained)
