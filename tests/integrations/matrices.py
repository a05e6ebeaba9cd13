"""Parameters of which `make test` runs a few, and `make test-full` all."""

import pytest

from tests.integrations.runs import FORMERS

# PaddleNLP runs the unified format that both share, and PaddleFormers its flex_checkpoint.
MAIN_FORMAT = "default" if FORMERS else "unified"


def slow_except(cases, *quick):
    return [
        pytest.param(
            *(case if isinstance(case, tuple) else [case]), marks=[] if case in quick else pytest.mark.slow
        )
        for case in cases
    ]
