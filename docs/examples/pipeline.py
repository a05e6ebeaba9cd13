"""Train a small transformer with DualPipeV. The losses are the same on one, two or three ranks.

python -m paddle.distributed.launch --nproc_per_node 2 docs/examples/pipeline.py
"""

import paddle
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import LayerDesc, PipelineLayer, SharedLayerDesc

import paddle_ucx as ucx

WORDS, WIDTH = 50, 32


def word_scores(embedding: nn.Embedding, hidden: paddle.Tensor) -> paddle.Tensor:
    return paddle.matmul(hidden, embedding.weight, transpose_y=True)


strategy = fleet.DistributedStrategy()
strategy.hybrid_configs = {"dp_degree": 1, "pp_degree": paddle.distributed.get_world_size()}
strategy.pipeline_configs = {"accumulate_steps": 8, "micro_batch_size": 2}
ucx.pipeline.init(strategy, log_level="WARNING")

layers = PipelineLayer(
    [
        SharedLayerDesc("words", nn.Embedding, None, "weight", WORDS, WIDTH),
        *(LayerDesc(nn.TransformerEncoderLayer, WIDTH, 4, 4 * WIDTH, dropout=0) for _ in range(4)),
        SharedLayerDesc("words", nn.Embedding, word_scores, "weight", WORDS, WIDTH),
    ],
    topology=fleet.get_hybrid_communicate_group().topology(),
    loss_fn=nn.CrossEntropyLoss(),
    use_dualpipev=True,
)
model = ucx.pipeline.distributed_model(layers)
optimizer = fleet.distributed_optimizer(paddle.optimizer.Momentum(0.05, parameters=layers.parameters()))

paddle.seed(0)
for step in range(1, 6):
    words = paddle.randint(0, WORDS, [16, 10])
    loss = model.train_batch([words, (words + 1) % WORDS], optimizer)
    print(f"step {step}: loss {loss.item():.6f}")
