import time

import numpy as np
import paddle
import pytest

from paddle_ucx.backend import loaders


class OneEach(paddle.io.IterableDataset):
    def __iter__(self):
        worker = paddle.io.get_worker_info().id
        time.sleep(0.3 if worker else 0.8)
        yield np.full(1, worker)


@pytest.mark.timeout(60)
def test_lasting_workers_may_all_run_dry_while_a_step_is_under_way():
    loader = paddle.io.DataLoader(OneEach(), batch_size=1, num_workers=2, persistent_workers=True)
    for _ in range(2):
        batches = loaders.stock_iteration(loader)
        time.sleep(1.5)
        assert sorted(batch.item() for batch in batches) == [0, 1]
