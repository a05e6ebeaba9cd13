"""One of two ranks that load a tensor-parallel Qwen2 both ways."""

from paddle.distributed import fleet
from paddlenlp.transformers import Qwen2ForCausalLM

import paddle_ucx as ucx
from tests.samples import STOCK, assert_same, values

strategy = fleet.DistributedStrategy()
strategy.hybrid_configs = {"mp_degree": 2}
fleet.init(is_collective=True, strategy=strategy)
rank = fleet.get_hybrid_communicate_group().get_model_parallel_rank()

folder = str(STOCK / "nlp2-tp")
theirs = Qwen2ForCausalLM.from_pretrained(folder, tensor_parallel_degree=2, tensor_parallel_rank=rank)
ours = Qwen2ForCausalLM(theirs.config)
columns = ["*.q_proj.*", "*.k_proj.*", "*.v_proj.*", "*.gate_proj.*", "*.up_proj.*", "lm_head.*"]
rows = ["*.o_proj.weight", "*.down_proj.weight", "*.embed_tokens.*"]
slices = dict.fromkeys(columns, ucx.Slice.column(rank, 2)) | dict.fromkeys(rows, ucx.Slice.row(rank, 2))
report = ucx.load_into(ours, folder, slices=slices)

assert ours.lm_head.weight.shape == [16, 32]
assert_same(ours.state_dict(), {key: values(tensor) for key, tensor in theirs.state_dict().items()})
print(len(report.loaded_keys), "tensors are equal")
