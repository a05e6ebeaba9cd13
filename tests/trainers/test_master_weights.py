"""Half-precision weights with float32 masters."""

import paddle
import pytest

import paddle_ucx as ucx
from paddle_ucx.cli import main
from tests.samples import assert_same, reference
from tests.trainers.runs import Job, Recording, assert_resumes_from_every_checkpoint
from tests.training.test_resume import HalfPrecisionMomentum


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
            (one.astype("float32") - paddle.rand(one.shape)).square().sum() for one in model.parameters()
        )


JOB = Job({"max_steps": 4}, kind=InHalfPrecision)


def test_master_weights_resume_exactly(tmp_path):
    assert_resumes_from_every_checkpoint(JOB, tmp_path)
    masters = reference(tmp_path / "whole" / "checkpoint-4", "master_weights")
    assert masters
    assert_same(reference(tmp_path / "from2" / "checkpoint-4", "master_weights"), masters)


def test_absent_master_weights_are_made_from_the_weights_only_on_request(tmp_path):
    whole, folder = JOB.ours(tmp_path), tmp_path / "checkpoint-2"
    for path in folder.glob("master_weights*"):
        path.unlink()
    assert main(["accept", str(folder)]) == 0
    with pytest.raises(ucx.CheckpointError, match="no master weights"):
        JOB.ours(tmp_path / "again", folder)
    resumed = JOB.ours(tmp_path / "again", folder, unified_checkpoint_config="master_weight_compatible")
    assert resumed.losses[0] == whole.losses[2]
    assert resumed.losses[1][1] == pytest.approx(whole.losses[3][1], rel=0.01)
