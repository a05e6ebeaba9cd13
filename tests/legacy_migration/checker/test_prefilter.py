"""The prefilter changes no finding. `assert_marks` also asserts that for every sample."""

import pytest

from legacy_migration import removed
from legacy_migration.checker.rules import matches_prefilter

PATHS = [*removed.FLEET_EXECUTOR, *removed.DISTRIBUTED_INFERENCE, *removed.EXECUTION_STRATEGY]
PATHS += [*removed.OTHER_NAMES, removed.USE_NEW_EXECUTOR, removed.FROM_GENERATOR, removed.FLUID]
SPELLINGS = {
    "alias.py": "from paddle.jit import api as a\n@a.not_to_static\ndef f(): pass",
    "libpaddle.py": "from paddle.base import libpaddle as c\nc.get_spmd_rule",
    "fleet.py": "from paddle.distributed.fleet import auto as a\na.static.topology",
    "dashes.sh": "python train.py --pipeline-schedule-mode stream",
    "option.sh": "python paddle_job.py --use-new-executor",
    "attached.sh": "python train.py -oEngine.max_steps=5",
    "escaped.json": r'{"script": "cd x\n@INERT=0 python train.py"}',
}


@pytest.mark.parametrize("path", PATHS)
def test_a_removed_name_is_found_when_no_two_of_its_parts_are_adjacent(repo, path):
    first, *others = path.split(".")
    steps = "".join(f"x{number + 1} = x{number} . {part}\n" for number, part in enumerate(others))
    assert repo.write({"a.py": f"import {first} as x0\n{steps}"}).findings()
    assert repo.findings() == repo.findings_without_prefilter()


@pytest.mark.parametrize("name", SPELLINGS)
def test_an_unusual_spelling_is_found(repo, name):
    assert repo.write({name: SPELLINGS[name]}).findings()
    assert repo.findings() == repo.findings_without_prefilter()


def test_ordinary_code_is_filtered_out():
    assert not matches_prefilter("import paddle\npaddle.seed(1)  # automatic checkpoints, with an Engine")
