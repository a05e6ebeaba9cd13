"""Runs an old job, on Paddle 2.6.2 or here.

As a script, with RESULTS, CHECKPOINTS and JOB, a rank writes RESULTS/JOB.RANK.json. Without arguments it
lists the jobs.
"""

import json
import os
import sys
from pathlib import Path

import paddle

from tests.legacy_migration.runtime import old_replica_jobs, old_static_jobs  # noqa: F401 (they add jobs)
from tests.legacy_migration.runtime.old_jobs import FLAG, JOBS, Folders


def enable_paddle26_on_cpu(ranks):
    """2.6.2 assumes a GPU. These let it run on the CPU, and are no part of any job."""
    paddle.static.cuda_places = lambda *_: paddle.static.cpu_places(1)
    os.environ.pop("POD_NAME", None)
    if ranks > 1:
        paddle.distributed.auto_parallel.static.process_group.ProcessGroup.instantiate = lambda _: None
        paddle.distributed.gloo_init_parallel_env(
            paddle.distributed.get_rank(), ranks, os.environ["GLOO_ADDRESS"]
        )


def run(name, folders):
    """Returns what the job saw, as JSON."""
    function, executor, ranks = JOBS[name]
    os.environ[FLAG] = str(executor == "new")
    if paddle.__version__ == "2.6.2":
        enable_paddle26_on_cpu(ranks)
    if ranks > 1:
        paddle.enable_static()
    with paddle.utils.unique_name.guard():
        seen = function(folders) if function.__code__.co_argcount else function()
    return json.dumps(seen, default=lambda array: array.tolist())


if __name__ == "__main__":
    if sys.argv[1:]:
        results, stored, name = Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3]
        (results / f"{name}.{paddle.distributed.get_rank()}.json").write_text(
            run(name, Folders(results, stored))
        )
    else:
        print(json.dumps({name: old_job.ranks for name, old_job in JOBS.items()}))
