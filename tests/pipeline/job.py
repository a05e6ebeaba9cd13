"""One rank of a job that runs many cases, since starting ranks takes longer than a case.

Usage: job.py FOLDER DEGREES CASE...  Each case that passes on this rank leaves FOLDER/CASE.RANK.
"""

import faulthandler
import json
import sys
from pathlib import Path

import paddle

from tests.pipeline import comparing, failure_cases, precision_cases, training_cases

folder, degrees, *names = sys.argv[1:]
degrees, rank = json.loads(degrees), paddle.distributed.get_rank()
comparing.start(**degrees)
for name in names:
    print("case", name, flush=True)
    faulthandler.dump_traceback_later(150, exit=True)
    (vars(training_cases) | vars(precision_cases) | vars(failure_cases))[name](Path(folder))
    Path(folder, f"{name}.{rank}").touch()
