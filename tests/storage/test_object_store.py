import paddle

import paddle_ucx as ucx
from tests.launching import CPU, Job, runs_on


@runs_on(CPU, Job(2))
def test_first(s3):
    paddle.seed(0)
    model = paddle.nn.Linear(2500, 2500)
    opt = paddle.optimizer.AdamW(parameters=model.parameters())
    for i in 1, 1, 2:
        ucx.save(f"{s3.url}/run/checkpoint-{i}", model, opt, {"step": i})
    print(s3.keys(), s3.uploads())
    assert ucx.resume(ucx.latest(f"{s3.url}/run"), model, opt) == {"step": 2}
    assert ucx.latest(f"{s3.url}/a/b") is None
