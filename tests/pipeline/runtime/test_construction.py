"""`use_dualpipev`, ranks with nothing to train, and NumPy's values between stages."""

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import LayerDesc, PipelineLayer
from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionOptimizer

import paddle_ucx as ucx
from paddle_ucx.pipeline.runtime.model import DualPipeV
from tests import gloo_support
from tests.launching import runs_on
from tests.pipeline import models
from tests.pipeline.comparing import Comparison, ReferenceModel, assert_close, hcg, stage_count, v_shaped
from tests.pipeline.jobs import DATA, ONE, SHARDING, TWO, TWO_MLUS
from tests.pipeline.models import Dense, squared_error, stage_with, vectors


class Model(PipelineLayer):
    """Written for 1F1B: an embedding, blocks, a norm and a head."""

    def __init__(self, blocks, seg_method="layer:Dense", **options):
        self.descriptions = [LayerDesc(nn.Tanh), *models.dense(blocks), *[LayerDesc(nn.Tanh)] * 2]
        super().__init__(self.descriptions, None, hcg().topology(), squared_error, seg_method, **options)


@runs_on(TWO)
@pytest.mark.parametrize(
    ("blocks", "own", "given", "expected"),
    [
        (8, "layer:Dense", None, [0, 3, 5, 7, 11]),
        (6, "layer:Dense", None, [0, 3, 5, 6, 9]),  # three for each rank
        (5, "layer:Dense", None, [0, 2, 4, 5, 8]),
        (2, "layer:Dense", None, [0, 1, 3, 4, 5]),
        (5, "layer:Missing", None, [0, 2, 4, 6, 8]),
        (5, "uniform", None, [0, 2, 4, 6, 8]),
        (5, [0, 6, 8], None, [0, 3, 6, 7, 8]),
        (5, [0, 7], None, [0, 2, 4, 6, 8]),
        (5, "uniform", [0, 1, 2, 3], [0, 1, 2, 3, 8]),
        (5, "uniform", (0, 1, 2, 7, 8), [0, 1, 2, 7, 8]),
    ],
)
def test_the_models_own_cut_is_carried_over_to_the_v(blocks, own, given, expected):
    with ucx.pipeline.use_dualpipev(given):
        assert Model(blocks, own).segment_parts == expected


@runs_on(TWO)
def test_fleet_runs_only_what_was_built_in_the_block_on_our_schedule():
    with ucx.pipeline.use_dualpipev([0, 1, 2, 3, 7]), ucx.pipeline.use_dualpipev():
        layers = Model(4, num_virtual_pipeline_stages=2)
    assert layers.segment_parts == [0, 2, 3, 4, 7]
    model, reference = fleet.distributed_model(layers), ReferenceModel(layers.descriptions)
    assert isinstance(model, DualPipeV)
    expected = np.mean([squared_error(reference(x), y).item() for x, y in vectors(0, 4)])
    assert_close(model.forward_backward_pipeline(vectors(0, 4)), expected, "loss")
    assert model.is_pipeline_last_stage() == (hcg().get_stage_id() == 0)
    assert type(fleet.distributed_model(Model(4))).__name__ == "PipelineParallel"


@runs_on(TWO)
@pytest.mark.parametrize(
    ("blocks", "arguments", "message"),
    [
        (0, {}, "3 layers.*4 stages for 2 ranks"),
        (4, {"seg_method": "layer:Missing"}, "does not cut 7 layers into 4 stages"),
        (4, {"seg_method": [0, 3, 3, 5, 7]}, "5 rising indices from 0 to 7"),
        (4, {"seg_method": [0, 1, 2, 3, 9]}, "5 rising indices"),
        (4, {"seg_method": "uniform", "sample": [0, 0]}, "both a seg_method and a sample"),
        (4, {"path": "cut.json"}, "nothing is measured, so path has no use"),
    ],
)
def test_what_cannot_be_cut_is_refused(blocks, arguments, message):
    with pytest.raises(ucx.PipelineError, match=message), ucx.pipeline.use_dualpipev(**arguments):
        Model(blocks)
    assert len(Model(4).segment_parts) == 3


def _only_the_ends_train():
    return [LayerDesc(Dense), LayerDesc(nn.Tanh), LayerDesc(nn.Softsign), LayerDesc(Dense)]


@runs_on(TWO, slow=[TWO_MLUS, DATA, SHARDING])
def test_a_rank_without_parameters_joins_the_clipping():
    comparison = Comparison(_only_the_ends_train(), squared_error, vectors)
    for _ in range(2):
        comparison.step(3, gradients=False)


@runs_on(TWO, slow=[TWO_MLUS])
@pytest.mark.parametrize("form", ["sgd", "groups", "scaler", "mixed precision"])
def test_a_rank_without_parameters_trains_saves_and_resumes(form, tmp_path):
    def job():
        layers = v_shaped(_only_the_ends_train(), squared_error)
        weights = layers.parameters()
        if form == "groups":
            weights = [{"params": weights[:1], "weight_decay": 0.0}, {"params": weights[1:]}]
        optimizer = (paddle.optimizer.SGD if form == "sgd" else paddle.optimizer.AdamW)(
            0.1, parameters=weights
        )
        if form == "mixed precision":
            fleet.utils.mix_precision_utils.MixPrecisionLayer(layers)
            optimizer = MixPrecisionOptimizer(optimizer)
        return ucx.pipeline.distributed_model(layers), fleet.distributed_optimizer(optimizer)

    def step(model, optimizer):
        scaler = paddle.amp.GradScaler(init_loss_scaling=4) if form == "scaler" else None
        return model.train_batch(vectors(0, 4), optimizer, scaler=scaler).item()

    first = job()
    start = step(*first)
    ucx.save(tmp_path / "saved", *first)
    expected = [step(*first) for _ in range(2)]
    again = job()
    ucx.resume(tmp_path / "saved", *again)
    assert [step(*again) for _ in range(2)] == expected
    assert start != expected[0]


@runs_on(ONE)
@pytest.mark.parametrize("name", sorted(set(paddle.optimizer.__all__) - {"Optimizer", "LBFGS"}))
def test_each_optimizer_steps_without_parameters(name):
    optimizer = getattr(paddle.optimizer, name)(learning_rate=0.1, parameters=[])
    optimizer.step()
    optimizer.clear_grad()
    assert not optimizer.state_dict()


@runs_on(slow=[SHARDING])
@pytest.mark.ends_job  # it patches gloo for good
def test_a_rank_without_parameters_trains_and_saves_under_split_param(tmp_path):
    gloo_support.enable_hybrid_parallel()
    fleet.fleet._user_defined_strategy.hybrid_configs["sharding_configs"].split_param = True
    layers, descriptions = v_shaped(_only_the_ends_train(), squared_error), _only_the_ends_train()
    model, reference = ucx.pipeline.distributed_model(layers), ReferenceModel(descriptions)
    optimizers = [paddle.optimizer.AdamW(0.01, parameters=one.parameters()) for one in (layers, reference)]
    optimizer = fleet.distributed_optimizer(optimizers[0])
    assert type(optimizer._inner_opt).__name__ == "DygraphShardingOptimizerV2"
    for _ in range(3):
        expected = sum(squared_error(reference(x), y) for x, y in vectors(0, 4)) / 4
        expected.backward()
        optimizers[1].step()
        optimizers[1].clear_grad()
        assert_close(model.train_batch(vectors(0, 4), optimizer), expected, "loss")
        ucx.save(tmp_path / "saved", model, optimizer)
        ucx.resume(tmp_path / "saved", model, optimizer)


VALUES = (
    np.int64(3),
    np.float32(0.1),
    np.float64("nan"),
    np.bool_(True),
    np.uint64(2**64 - 1),
    np.complex64(1j),
)
VALUES += np.arange(6, dtype=">i2").reshape(2, 3).T, np.array(1.5), np.zeros((0, 2), "float16")


@runs_on(ONE, TWO)
def test_numpys_numbers_and_arrays_arrive_as_they_were_sent():
    def forward(self, given):
        x, values = given if isinstance(given, tuple) else (given, {np.int32(7): VALUES})
        assert type(next(iter(values))) is np.int32
        for value, sent in zip(values[7], VALUES, strict=True):
            assert (type(value), value.dtype, value.shape) == (type(sent), sent.dtype, sent.shape)
            assert value.tobytes() == sent.tobytes()
        return self.linear(x), values

    stages = models.dense(stage_count(), stage_with(forward))
    Comparison(stages, lambda outputs, targets: squared_error(outputs[0], targets), vectors).step(2)
