"""Saves of simulated ranks: what they cost must grow no faster than the ranks. Nothing is timed."""

import pytest

from paddle_ucx.checkpoint.planning import balance
from tests.benchmarks.large_jobs import layouts
from tests.benchmarks.scale import SavingJob

LAYERS = 4
SLOW = {"tensor 8, pipeline 4", "tensor 8, pipeline 4, stage 1", "tensor 8, pipeline 4, split_param"}


def costs(size, layout, shares_files, folder):
    with SavingJob(layouts(size, LAYERS)[layout], shares_files, folder) as job:
        return job.save(), job.save()


@pytest.mark.parametrize(
    "layout", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in layouts(32)]
)
def test_the_counts_grow_at_most_linearly(tmp_path, layout):
    small, large = (costs(size, layout, False, tmp_path) for size in (32, 128))
    for few, many in zip(small, large, strict=True):
        # Without the checksums, which are the same at both sizes and would hide the rest.
        checksums = 0.9 * few.store_bytes - 32 * 8000
        assert many.store_bytes - checksums <= 4 * (few.store_bytes - checksums)
        assert many.store_calls <= 4.2 * few.store_calls
        assert many.rank_calls <= few.rank_calls + 5
        assert many.rank_bytes <= few.rank_bytes
        assert many.manifest_bytes <= 2 * few.manifest_bytes


@pytest.mark.parametrize("shares_files", [True, False])
def test_a_repeated_save_sends_no_key_and_a_drifted_rank_only_its_own(tmp_path, shares_files):
    def planning_bytes(layers):
        with SavingJob(layouts(128, layers)["replicas"], shares_files, tmp_path) as job:
            first, again = job.save(), job.save()
            idle = min(job.bytes[rank] for rank in range(128))
            job.drifted = {5}
            job.save()
            drifted = job.save()
        assert first.files_of_rank <= 3 * balance.MAX_WRITERS
        assert drifted.store_calls < 1.5 * again.store_calls
        assert drifted.files > again.files
        return idle, min(job.bytes[rank] for rank in range(128))

    assert planning_bytes(8) == pytest.approx(planning_bytes(2), rel=0.02)
