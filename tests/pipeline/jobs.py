"""The jobs that the pipeline's tests run in. Tests in equal jobs share a launch."""

from tests.launching import Job
from tests.pipeline.comparing import start

ONE = Job(1, start, name="1rank")  # fleet is set up once in a process, so not in pytest's
TWO = Job(2, start, name="2ranks")
THREE = Job(3, start, name="3ranks")
FOUR = Job(4, start, name="4ranks")
DATA = Job(4, start, {"pp_degree": 2, "dp_degree": 2}, name="2x2data")
TENSOR = Job(4, start, {"pp_degree": 2, "mp_degree": 2}, name="2x2tensor")
SHARDING = Job(4, start, {"pp_degree": 2, "sharding_degree": 2}, name="2x2sharding")

TWO_MLUS = Job(2, start, mlu=True, name="2mlus")
THREE_MLUS = Job(3, start, mlu=True, name="3mlus")
DATA_MLUS = Job(4, start, DATA.arguments, mlu=True, name="2x2data_mlus")
TENSOR_MLUS = Job(4, start, TENSOR.arguments, mlu=True, name="2x2tensor_mlus")
# As with PaddleNLP's settings for NPUs.
ONE_POOL_MLUS = Job(
    2, start, mlu=True, env={"FLAGS_allocator_strategy": "naive_best_fit"}, name="one_pool_mlus"
)
