"""A job that may be preempted at any time. It starts from its last checkpoint, or from pretrained weights.

python -m paddle.distributed.launch --nproc_per_node 2 docs/examples/train.py OUTPUT [PRETRAINED]
"""

import sys

import paddle
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import LayerDesc, PipelineLayer

import paddle_ucx as ucx

WORDS, WIDTH, STEPS, SAVE_EVERY = 64, 128, 60, 30


def descriptions() -> list[LayerDesc]:
    blocks = (LayerDesc(nn.TransformerEncoderLayer, WIDTH, 4, 4 * WIDTH, dropout=0.1) for _ in range(4))
    return [LayerDesc(nn.Embedding, WORDS, WIDTH), *blocks, LayerDesc(nn.Linear, WIDTH, WORDS)]


def main(output: str, pretrained: str | None = None) -> None:
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {"dp_degree": 1, "pp_degree": paddle.distributed.get_world_size()}
    strategy.pipeline_configs = {"accumulate_steps": 4, "micro_batch_size": 2}
    ucx.pipeline.init(strategy, log_level="WARNING")
    paddle.seed(paddle.distributed.get_rank())

    topology = fleet.get_hybrid_communicate_group().topology()
    layers = PipelineLayer(
        descriptions(), topology=topology, loss_fn=nn.CrossEntropyLoss(), use_dualpipev=True
    )
    model = ucx.pipeline.distributed_model(layers)
    schedule = paddle.optimizer.lr.CosineAnnealingDecay(1e-3, STEPS)
    optimizer = fleet.distributed_optimizer(paddle.optimizer.AdamW(schedule, parameters=layers.parameters()))

    with ucx.Checkpointer(output, model, optimizer, every=SAVE_EVERY, keep=2) as checkpoints:
        done = checkpoints.resume()
        if pretrained and not done:
            ucx.load_into(layers, pretrained)
        for step in range(done + 1, STEPS + 1):
            words = paddle.randint(0, WORDS, [8, 16])
            loss = model.train_batch([words, (words + 1) % WORDS], optimizer, schedule)
            print(f"step {step} loss {loss.item()}", flush=True)
            checkpoints.step(step)


if __name__ == "__main__":
    main(*sys.argv[1:])
