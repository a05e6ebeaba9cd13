"""A job that saves or resumes, alone or as a rank, and writes what it draws next to OUT/<rank>.json."""

import argparse
import json
import warnings
from pathlib import Path

import paddle
from paddle.distributed import fleet

import paddle_ucx as ucx
from tests.rng.drawing import draws

parser = argparse.ArgumentParser()
parser.add_argument("action", choices=["save", "load"])
parser.add_argument("folder")
parser.add_argument("out", type=Path)
parser.add_argument("--device")
parser.add_argument("--axis", help="dp or mp: what the two ranks of a launch are")
parser.add_argument("--reseed", type=int)
arguments = parser.parse_args()

if arguments.device:
    paddle.set_device(arguments.device)
if arguments.axis:
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {f"{arguments.axis}_degree": 2}
    fleet.init(is_collective=True, strategy=strategy)
rank = paddle.distributed.get_rank()
tracker = fleet.meta_parallel.get_rng_state_tracker()
# A resumed job seeds itself differently, so that only a restore can make the draws agree.
offset = 0 if arguments.action == "save" else 50
tracker.add("global_seed", 100_000 + offset)
tracker.add("local_seed", 200_000 + offset + rank)

result = {"device": paddle.get_device()}
if arguments.action == "save":
    tracker.add("added_later", 300_000 + rank)
    for _ in range(1 + 2 * rank):
        draws()
    ucx.rng.save(arguments.folder)
else:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result["restored"] = ucx.rng.load(arguments.folder, reseed=arguments.reseed)
        except ucx.RngError as error:
            result["error"] = str(error)
    result["warnings"] = [str(warning.message) for warning in caught]
result["draws"] = [draws(), draws()]
(arguments.out / f"{rank}.json").write_text(json.dumps(result))
