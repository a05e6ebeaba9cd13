"""One of two pipeline stages that load a whole Qwen2 checkpoint."""

import paddle
from paddle.distributed import fleet
from paddlenlp.transformers import Qwen2Config, Qwen2ForCausalLMPipe

import paddle_ucx as ucx
from tests.samples import STOCK, assert_same, reference

paddle.distributed.ParallelEnv._device_id = 0  # fleet's pipeline reads it, and Paddle sets none on the CPU
strategy = fleet.DistributedStrategy()
strategy.hybrid_configs = {"pp_degree": 2}
fleet.init(is_collective=True, strategy=strategy)

stage = Qwen2ForCausalLMPipe(Qwen2Config.from_pretrained(str(STOCK / "nlp-base"), pipeline_parallel_degree=2))
report = ucx.load_into(fleet.distributed_model(stage), STOCK / "nlp-base")

whole = reference(STOCK / "nlp-base")
assert report.loaded_keys
assert report.unexpected_keys
assert_same(stage.state_dict(), {key: whole[key] for key in whole if key not in report.unexpected_keys})
print("its share is equal")
