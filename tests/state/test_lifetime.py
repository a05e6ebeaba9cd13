"""A training loop's output folder through a random history."""

import paddle
import pytest
from hypothesis import Phase, settings
from hypothesis.stateful import run_state_machine_as_test

import paddle_ucx as ucx
from paddle_ucx.state import retention
from tests import faults
from tests.state.lifetime import Lifetime


class TrainingLoop(Lifetime):
    changes_in_a_save = 42

    def job(self, start, step, limit):
        if step % 2:
            faults.without_exchange().start()  # this is a fork
        state = {"w": paddle.create_parameter([300], "float32")}
        optimizer = paddle.optimizer.Momentum(parameters=list(state.values()))
        if start:
            assert start.name.endswith(f"-{ucx.resume(start, state, optimizer)}")
        ucx.save(folder := self.output / f"checkpoint-{step}", state, optimizer, extra=step)
        if limit:
            retention.rotate(retention.plan(folder, None, has_rolled_back=True), limit)


@pytest.mark.parametrize("histories", [3, pytest.param(25, marks=pytest.mark.slow)])
def test_latest_gives_the_newest_good_checkpoint(histories):
    options = settings(max_examples=histories, stateful_step_count=20, phases=[Phase.generate])
    run_state_machine_as_test(TrainingLoop, settings=options)
