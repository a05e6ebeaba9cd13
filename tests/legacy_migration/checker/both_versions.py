"""Running a job on the real Paddle 2.6.2 and on the installed one."""

import json
import subprocess
import sys

from tests.legacy_migration.api.__main__ import OLD_PYTHON
from tests.processes import environment

OLD, NEW = OLD_PYTHON, sys.executable


def printed(python, script):
    """The JSON on the last line of its output."""
    done = subprocess.run([python, script], env=environment(), capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])
