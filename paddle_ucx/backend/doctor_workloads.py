"""The small model, transfers and products with which `doctor` tries a job's devices."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import paddle
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet import meta_parallel

from paddle_ucx.backend import groups, places, ranks, tensors
from paddle_ucx.backend.protocols import Array, Layer, Optimizer, Tensor

# Blocks until what was begun has ended.
Wait = Callable[[], object]


class Block(nn.Layer):  # type: ignore[misc]
    """A residual block, whose weights depend only on its number."""

    def __init__(self, number: int, width: int, is_sharded: bool) -> None:
        super().__init__()
        self.number = number
        if is_sharded:
            self.up = meta_parallel.ColumnParallelLinear(width, width, has_bias=False, gather_output=False)
            self.down = meta_parallel.RowParallelLinear(width, width, has_bias=False, input_is_parallel=True)
        else:
            self.up, self.down = (nn.Linear(width, width, bias_attr=False) for _ in range(2))
        up, down = np.random.default_rng(number).standard_normal((2, width, width), np.float32) / width**0.5
        for layer, values in zip((self.up, self.down), _shards([up, down / 4], is_sharded), strict=True):
            layer.weight.set_value(np.ascontiguousarray(values, np.float32))

    def forward(self, hidden: Tensor) -> Tensor:
        residual: Tensor = self.down(paddle.tanh(self.up(hidden)))
        return hidden + residual


def strategy(stages: int, shards: int, micro_batches: int, rows: int) -> fleet.DistributedStrategy:
    """The pipeline is the outermost axis, so that it crosses hosts if there are several."""
    result = fleet.DistributedStrategy()
    result.hybrid_configs = {
        "pp_degree": stages,
        "mp_degree": shards,
        "dp_degree": ranks.world_size() // (stages * shards),
        "order": ["pp", "dp", "sharding", "sep", "mp"],
    }
    result.pipeline_configs = {"accumulate_steps": micro_batches, "micro_batch_size": rows}
    return result


def pipeline_layers(blocks: int, width: int) -> Layer:
    is_sharded = len(ranks.tensor_parallel_group()) > 1
    layers: Layer = meta_parallel.PipelineLayer(
        [meta_parallel.LayerDesc(Block, number, width, is_sharded) for number in range(blocks)],
        topology=fleet.get_hybrid_communicate_group().topology(),
        loss_fn=_loss,
        use_dualpipev=True,
    )
    return layers


def distributed_sgd(layers: Layer, rate: float) -> Optimizer:
    optimizer: Optimizer = fleet.distributed_optimizer(paddle.optimizer.SGD(rate, layers.parameters()))
    return optimizer


def train_reference(
    blocks: int, width: int, rate: float, data: list[Tensor], steps: int
) -> tuple[list[float], Layer]:
    """Train the same model in this process alone. Returns the losses and the model."""
    model = nn.Sequential(*(Block(number, width, False) for number in range(blocks)))
    optimizer, losses = paddle.optimizer.SGD(rate, model.parameters()), []
    for _ in range(steps):
        loss = _loss(model(data[0]), data[1])
        loss.backward()
        optimizer.step()
        optimizer.clear_grad(set_to_zero=False)
        losses.append(loss.item())
    return losses, model


def weights_of(model: Layer, as_shards: bool = False) -> dict[int, Array]:
    """By block. With `as_shards`, only what tensor parallelism gives this rank of each."""
    blocks = (layer for layer in model.sublayers() if isinstance(layer, Block))
    return {
        block.number: np.concatenate(
            _shards([block.up.weight.numpy(), block.down.weight.numpy()], as_shards), None
        )
        for block in blocks
    }


def to_device(array: Array) -> Tensor:
    tensor: Tensor = paddle.to_tensor(array)
    return tensor


def begin_all_reduce(tensor: Tensor) -> Wait:
    """Among all ranks, and not on the compute stream."""
    wait: Wait = paddle.distributed.all_reduce(tensor, sync_op=False).wait
    return wait


class Link:
    """A connection from an even pipeline rank to the next, if there is one. Every rank must make it."""

    def __init__(self, nbytes: int) -> None:
        self._group = None
        for stages in fleet.get_hybrid_communicate_group().topology().get_comm_list("pipe"):
            for pair in zip(stages[::2], stages[1::2], strict=False):
                group = paddle.distributed.new_group(list(pair))
                if ranks.rank() in pair:
                    self._group = group
        self.exists = self._group is not None
        self._buffer = tensors.allocate((nbytes // 4,), "float32", places.current_device()).tensor
        self._thread = ThreadPoolExecutor(1)

    def barrier(self) -> None:
        """Return on both ends at about the same time, with the device idle."""
        if self.exists:
            paddle.distributed.all_reduce(to_device(np.zeros(1, np.float32)), group=self._group)
        synchronize()

    def begin(self, count: int) -> Wait:
        """As the pipeline does it: on the group's stream, or on gloo, whose calls block, on a thread."""
        if groups.is_gloo():
            return self._thread.submit(self._post, count).result
        tasks = self._post(count)
        return lambda: [task.wait() for task in tasks]

    def _post(self, count: int) -> list[groups.CommTask]:
        if self._group is None:
            return []
        group, peer = self._group.process_group, 1 - self._group.rank
        return [(group.send if peer else group.recv)(self._buffer, peer, False) for _ in range(count)]


def multiply(matrix: Tensor, count: int) -> None:
    for _ in range(count):
        paddle.matmul(matrix, matrix)


def synchronize() -> None:
    if (device := places.current_device()) != places.HOST:
        places.synchronize(device)


def device_name(device: str) -> str:
    """The product's name, where Paddle and the device's plugin tell it."""
    if device != places.HOST:
        with suppress(Exception):
            owner = paddle.device.cuda if places.kind_of(device) == "gpu" else paddle.device
            return str(owner.get_device_name(device))
    return places.kind_of(device)


def build_versions() -> dict[str, str]:
    """The versions of the vendors' libraries that Paddle was built with."""
    names = "cuda", "cudnn", "nccl", "xpu_xre", "xpu_xccl"
    versions = {name: str(getattr(paddle.version, name, str)()) for name in names}
    return {name: version for name, version in versions.items() if version not in ("", "0", "False")}


def _loss(output: Tensor, target: Tensor) -> Tensor:
    difference = output - target
    return (difference * difference).mean()


def _shards(weights: list[Array], is_sharded: bool) -> list[Array]:
    if not is_sharded:
        return weights
    group = ranks.tensor_parallel_group()
    position = group.index(ranks.rank())
    return [
        np.split(weight, len(group), axis)[position] for weight, axis in zip(weights, (1, 0), strict=True)
    ]
