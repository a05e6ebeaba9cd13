"""An own loop for tests/preempting.py, with dropout, noisy samples, workers and evaluations."""

from tests.preempting import RankLog

log = RankLog()  # before the imports, which are a part of the start-up

import numpy as np  # noqa: E402
import paddle  # noqa: E402
from paddle import nn  # noqa: E402

import paddle_ucx as ucx  # noqa: E402
from tests.state.jobs import adamw  # noqa: E402

SETTINGS = log.settings
WIDTH = 272  # a weight is then large enough for its snapshot to overlap the next step


def sample(index):
    log.sleep("sample")
    return index, (np.sin(np.arange(4) + index) + np.random.rand(4)).astype("float32")


class Samples(paddle.io.Dataset):
    def __len__(self):
        return SETTINGS["samples"]

    def __getitem__(self, index):
        return sample(index)


class Stream(paddle.io.IterableDataset):
    def __iter__(self):
        worker = paddle.io.get_worker_info()
        return map(sample, range(worker.id, SETTINGS["samples"], worker.num_workers))


def evaluate(model):
    log.note("evaluation")
    model.eval()
    with paddle.no_grad():
        for _ in range(SETTINGS.get("evaluation_batches", 4)):
            log.evaluation_batch()
            loss = model(paddle.ones([2, 4])).mean()
            if paddle.distributed.get_world_size() > 1:
                paddle.distributed.all_reduce(loss)
    model.train()
    log.note("evaluated")


def main():
    log.wait_for_store()
    if paddle.distributed.get_world_size() > 1:
        paddle.distributed.init_parallel_env()
    paddle.seed(paddle.distributed.get_rank())
    model = nn.Sequential(
        nn.Linear(4, WIDTH), nn.Dropout(0.3), nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 4)
    )
    if paddle.distributed.get_world_size() > 1:
        model = paddle.DataParallel(model)
    optimizer, is_stream = adamw(model), SETTINGS.get("stream", False)
    dataset = Stream() if is_stream else Samples()
    loader = ucx.DataLoader(dataset, batch_size=2, shuffle=not is_stream, seed=0, num_workers=2)
    with ucx.Checkpointer("output", model, optimizer, state={"data": loader}, every=3, keep=2) as checkpoints:
        log.note("resume")
        step = checkpoints.resume()
        while step < SETTINGS["steps"]:
            for ids, inputs in loader:
                (model(inputs) - inputs).square().mean().backward()
                log.step(step, ids)
                optimizer.step()
                optimizer.clear_grad()
                optimizer._learning_rate.step()
                step += 1
                checkpoints.step(step)
                if not step % 4:
                    evaluate(model)
                if step == SETTINGS["steps"]:
                    break
    log.end(model, optimizer)


main()
