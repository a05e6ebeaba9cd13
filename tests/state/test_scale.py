"""Saves of simulated ranks: what they cost must grow no faster than the ranks. Nothing is timed."""

import pytest

from tests.benchmarks.large_jobs import layouts
from tests.benchmarks.scale import SavingJob

QUICK = "replicas", "tensor 8, split_param", "stage 3, 8 replicas"


def saving(size, layers, layout, shares_files, folder):
    """Without the checksums, which are the same for any number of ranks and would hide the rest."""
    return SavingJob(layouts(size, layers)[layout], shares_files, folder, with_checksums=False)


@pytest.mark.parametrize(
    "layout", [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in layouts(32)]
)
@pytest.mark.parametrize("shares_files", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_counts_grow_at_most_linearly(tmp_path, layout, shares_files):
    def costs(size):
        with saving(size, 4, layout, shares_files, tmp_path) as job:
            return job.save(), job.save()

    for few, many in zip(costs(64), costs(128), strict=True):
        assert many.store_bytes <= 2.1 * few.store_bytes
        assert many.store_calls <= 2.1 * few.store_calls
        assert many.rank_calls <= few.rank_calls + 5
        assert many.rank_bytes <= 1.3 * few.rank_bytes
        assert many.manifest_bytes <= 2.1 * few.manifest_bytes


def test_a_repeated_save_sends_no_keys_and_of_a_drift_only_two_ranks_digests(tmp_path):
    def bytes_moved(layers):
        with saving(32, layers, "replicas", True, tmp_path) as job:
            first, again = job.save(), job.save()
            job.drifted = {5}
            job.save()
            assert job.save().files == 2 * first.files
            return again.store_bytes, sum(job.bytes[rank] for rank in range(6, 32))

    assert bytes_moved(8) == pytest.approx(bytes_moved(2), rel=0.05)
