"""Half-precision weights with float32 masters."""

import paddle
import pytest

import paddle_ucx as ucx
from paddle_ucx.cli import main
from tests.integrations.runs import Job, Recording, assert_continues
from tests.samples import assert_same, reference
from tests.state.test_resume import HalfPrecisionMomentum

pytestmark = pytest.mark.mainly_paddlenlp


class InHalfPrecision(Recording):
    def __init__(self, model, **arguments):
        super().__init__(model=model.to(dtype="bfloat16"), **arguments)

    def create_optimizer(self, lr_scheduler=None):
        self.optimizer = HalfPrecisionMomentum(
            lr_scheduler, parameters=self.model.parameters(), multi_precision=True
        )

    def compute_loss(self, model, inputs):
        # The CPU lacks most bfloat16 kernels.
        return sum(
            (weight.astype("float32") - paddle.rand(weight.shape)).square().sum()
            for weight in model.parameters()
        )


JOB = Job({"max_steps": 4}, kind=InHalfPrecision)


@pytest.mark.also_paddleformers
def test_master_weights_resume_exactly(tmp_path):
    uninterrupted = JOB.ours(tmp_path / "first")
    assert_continues(JOB.ours(tmp_path / "second", tmp_path / "first" / "checkpoint-2"), uninterrupted, 2)
    masters = reference(tmp_path / "first" / "checkpoint-4", "master_weights")
    assert masters
    assert_same(reference(tmp_path / "second" / "checkpoint-4", "master_weights"), masters)


def test_absent_master_weights_are_made_from_the_weights_only_on_request(tmp_path):
    uninterrupted, folder = JOB.ours(tmp_path), tmp_path / "checkpoint-2"
    for path in folder.glob("master_weights*"):
        path.unlink()
    assert main(["accept", str(folder)]) == 0
    with pytest.raises(ucx.CheckpointError, match="no master weights"):
        JOB.ours(tmp_path / "again", folder)
    resumed = JOB.ours(tmp_path / "again", folder, unified_checkpoint_config="master_weight_compatible")
    assert resumed.losses[0] == uninterrupted.losses[2]
    assert resumed.losses[1][1] == pytest.approx(uninterrupted.losses[3][1], rel=0.01)
