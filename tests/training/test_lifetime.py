import paddle
from hypothesis import Phase, settings

import paddle_ucx as ucx
from paddle_ucx.checkpoint import commit, removal
from paddle_ucx.training import retention
from tests.training.lifetime import Lifetime


class OwnLoop(Lifetime):
    changes_in_a_save = 36

    def job(self, start, step, limit):
        if step % 2:
            commit._exchange = lambda *folders: False  # as on NFS
        state = {"w": paddle.create_parameter([300], "float32")}
        optimizer = paddle.optimizer.Momentum(parameters=list(state.values()))
        if start:
            assert start.name.endswith(f"-{ucx.resume(start, state, optimizer)}")
        ucx.save(folder := self.output / f"checkpoint-{step}", state, optimizer, extra=step)
        if limit:
            kept, others = retention.plan(folder, None, has_rolled_back=True)
            for doomed in others[limit - len(kept) :]:
                removal.discard(doomed)


TestOwnLoop = OwnLoop.TestCase
TestOwnLoop.settings = settings(max_examples=25, stateful_step_count=20, phases=[Phase.generate])
