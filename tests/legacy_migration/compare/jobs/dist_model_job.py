"""A job that trains with `dist.to_static`, which both versions of Paddle have."""

import numpy as np
import paddle
import paddle.distributed as dist


class Data(paddle.io.Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return np.full(3, index / 12, "float32"), np.ones(1, "float32")


mesh = dist.ProcessMesh([0], dim_names=["x"])
model = dist.shard_layer(paddle.nn.Linear(3, 1), mesh)
optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())
loader = paddle.io.DataLoader(Data(), batch_sampler=paddle.io.BatchSampler(Data(), batch_size=4))
if paddle.__version__.startswith("2."):
    static_model, loader = dist.to_static(model, loader, paddle.nn.MSELoss(), optimizer)
else:
    loader = dist.shard_dataloader(loader, mesh)
    static_model = dist.to_static(model, loader, paddle.nn.MSELoss(), optimizer)
static_model.train()
for x, y in loader():
    static_model(x, y)
