"""A trainer reads its newest checkpoint once, and still goes back if that is damaged."""

from dataclasses import replace

import pytest

import paddle_ucx as ucx
from paddle_ucx.distributed.coordinator import current_coordinator
from tests.integrations import layouts, runs
from tests.integrations.layouts import ALL, DATA, MAIN
from tests.integrations.matrices import MAIN_FORMAT, slow_except
from tests.integrations.runs import FORMATS, Job, Samples, assert_continues
from tests.launching import CPU, runs_on
from tests.state.jobs import flip_bit
from tests.state.reads import counting

pytestmark = pytest.mark.mainly_paddlenlp


@pytest.fixture
def job(current_job):
    arguments = layouts.ARGUMENTS[current_job.arguments.get("layout", "data")]
    return Job(arguments | {"max_steps": 4}, lambda: Samples(16, "global"))


def resumed(job, output, **arguments):
    return job.run(lambda trainer: ucx.attach(trainer, share_reads=True), output, True, **arguments)


def damage_largest(folder, part):
    def damage():
        files = [path for path in folder.rglob("*") if path.is_file()]
        named = [path for path in files if str(path.relative_to(folder)).startswith(part)]
        path = max(named, key=lambda path: path.stat().st_size)
        flip_bit(path, 6 * path.stat().st_size)

    current_coordinator().run_on_rank0("test", damage)


@runs_on(MAIN, slow=[CPU, *(job for job in ALL if job != MAIN)])
@pytest.mark.parametrize("name", slow_except(FORMATS, MAIN_FORMAT))
@pytest.mark.parametrize("part", [pytest.param("model", marks=pytest.mark.slow), "optimizer"])
def test_damage_that_the_load_finds_leads_to_the_checkpoint_before(job, tmp_path, caplog, name, part):
    # Pickles get large enough that the damage is not found while planning.
    arguments = job.arguments | FORMATS[name] | {"save_steps": 2}
    job = replace(job, model={"vocab_size": 40_000}, arguments=arguments)
    uninterrupted = job.ours(tmp_path)
    damage_largest(tmp_path / "checkpoint-4", part)
    assert_continues(resumed(job, tmp_path, save_steps=9), uninterrupted, 2)
    assert f"Skipping {tmp_path / 'checkpoint-4'}" in caplog.text


@runs_on(slow=[DATA])
@pytest.mark.parametrize("name", FORMATS)
def test_replicas_read_it_once(job, tmp_path, name):
    job = replace(job, model={"vocab_size": 200_000}, arguments=job.arguments | FORMATS[name])
    job.ours(tmp_path, max_steps=1)
    size = sum(path.stat().st_size for path in (tmp_path / "checkpoint-1").rglob("*") if path.is_file())
    with counting() as reads:
        assert resumed(job, tmp_path, max_steps=2, save_strategy="no").state.global_step == 2
    assert 0.9 * size < sum(reads.by_rank()) < 1.3 * size


class Counting(runs.Recording):
    calls = 0

    def train(self, *arguments, **named):
        self.calls += 1
        return super().train(*arguments, **named)


def test_a_subclass_has_its_train_called_once(job, tmp_path):
    job = replace(job, kind=Counting)
    uninterrupted = job.ours(tmp_path, save_steps=2)
    damage_largest(tmp_path / "checkpoint-4", "optimizer")
    assert_continues(trainer := resumed(job, tmp_path, save_steps=9), uninterrupted, 2)
    assert trainer.calls == 1


def test_a_checkpoint_that_does_not_fit_is_not_skipped(job, tmp_path):
    job.ours(tmp_path, max_steps=2)
    with pytest.raises(ucx.CheckpointError, match="checkpoint-2"):
        resumed(replace(job, model={"vocab_size": 128}), tmp_path)
