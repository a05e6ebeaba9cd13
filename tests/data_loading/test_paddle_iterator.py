"""Paddle's own iteration, without its hangs."""

import multiprocessing
import time

import numpy as np
import paddle
import pytest

from paddle_ucx.backend import loaders


class OneSampleEach(paddle.io.IterableDataset):
    """A dataset whose workers each give one sample, when they are told to."""

    def __init__(self):
        self.may_yield = multiprocessing.Semaphore(0)

    def __iter__(self):
        assert self.may_yield.acquire(timeout=50)
        yield np.full(1, paddle.io.get_worker_info().id)


@pytest.mark.timeout(60)
def test_persistent_workers_may_all_run_out_of_data_during_a_step():
    dataset = OneSampleEach()
    loader = paddle.io.DataLoader(dataset, batch_size=1, num_workers=2, persistent_workers=True)
    for _ in range(2):
        batches = loaders.paddle_iterator(loader)
        for _ in range(2):
            dataset.may_yield.release()
        while any(loader._iterator._worker_status) and loader._iterator._thread.is_alive():
            time.sleep(0.01)  # the step
        assert sorted(batch.item() for batch in batches) == [0, 1]
