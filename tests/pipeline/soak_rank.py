"""A rank of soak.py's jobs. Usage: soak_rank.py FOLDER [lose_host]"""

import sys
import time
from pathlib import Path

import pytest
from paddle.distributed import get_rank

import paddle_ucx as ucx
from tests.pipeline import comparing
from tests.pipeline.models import vectors
from tests.pipeline.runtime import test_tied_weights, test_training


def train_until_stopped(model):
    for _ in range(10_000):
        model.forward_backward_pipeline(vectors(0, 4))
        (folder / f"training.{rank}").touch()


folder, rank = Path(sys.argv[1]), get_rank()
comparing.start()
test_training.test_a_transformer_trains_with_any_number_of_micro_batches()
(folder / f"transformer.{rank}").touch()
if "lose_host" in sys.argv[2:]:  # the wire between ranks 1 and 2 is cut once all are training
    test_tied_weights.test_a_weight_is_tied_across_ranks()
    cause = f"rank {2 if rank < 2 else 1} cannot be reached: its host has been silent for 10 s"
    with pytest.raises(ucx.PipelineError, match=cause):
        train_until_stopped(ucx.pipeline.distributed_model(comparing.dense_model(), silence_timeout=10))
    (folder / f"lost_host.{rank}").touch()
    time.sleep(60)  # until the others have reported
