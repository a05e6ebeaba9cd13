import pytest
from hypothesis import Phase, settings

from tests.integrations.runs import Job, Rotating
from tests.state.lifetime import Lifetime

pytestmark = pytest.mark.slow


class AttachedTrainer(Lifetime):
    changes_in_a_save = 60

    def job(self, start, step, limit):
        trainer = Job(kind=Rotating).ours(
            self.output, start, max_steps=step, save_steps=step, save_total_limit=limit
        )
        assert trainer.losses[0][0] == (int(start.name.rpartition("-")[2]) if start else 0)


TestAttachedTrainer = AttachedTrainer.TestCase
TestAttachedTrainer.settings = settings(max_examples=8, stateful_step_count=16, phases=[Phase.generate])
