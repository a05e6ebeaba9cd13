"""Each fault of the upstream trainers that docs/trainers.md lists: what an attached trainer does instead.

The slow tests at the end show that upstream still has the faults.
"""

import json
import os
import shutil

import pytest

import paddle_ucx as ucx
from tests.integrations.runs import FORMERS, Job, Recording, Samples, assert_continues, continues, library
from tests.samples import INDEX, UPSTREAM, assert_same, reference, write_checkpoint, write_file
from tests.state.jobs import flip_bit, weights

MODEL_FILE = "model-00001-of-00001.safetensors"
LAYOUT = "pt" if FORMERS else "np"
NO_SAVES = Job({"save_strategy": "no"})
each_file = pytest.mark.parametrize(
    "name", [MODEL_FILE, "optimizer-00001-of-00001.safetensors", "scheduler.pdparams"]
)
each_two_rank_sample = pytest.mark.parametrize(
    "name", ["pf2-O1"] if FORMERS else ["nlp2-tp", "nlp2-sh1", "nlp2-O1", "nlp2-O2"]
)
on_paddleformers = pytest.mark.skipif(not FORMERS, reason="PaddleNLP has no save_to_hf")


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    """Four steps make an epoch."""
    return Job().ours(tmp_path_factory.mktemp("uninterrupted"))


@pytest.fixture
def output(uninterrupted, tmp_path):
    return shutil.copytree(uninterrupted.args.output_dir, tmp_path / "output")


@pytest.fixture
def unattached(output):
    """The checkpoint of step 2, as the library alone would have written it."""
    for path in (output / "checkpoint-2").glob("ucx_*"):
        path.unlink()
    return output / "checkpoint-2"


@pytest.fixture
def in_two_files(unattached):
    stored = list(reference(unattached).items())
    (unattached / MODEL_FILE).unlink()
    write_checkpoint(unattached, dict(stored[:5]), dict(stored[5:]), layout=LAYOUT)
    return unattached


def with_flipped_bit(path):
    flip_bit(path, 8 * (path.stat().st_size - 4))
    return path.parent


def drop_a_tensor(folder):
    stored = reference(folder)
    key, _ = stored.popitem()
    write_file(folder / MODEL_FILE, stored, LAYOUT)
    assert key in json.loads((folder / INDEX).read_text())["weight_map"]
    return key


def same_samples():
    samples = Samples()
    samples.tokens[:] = samples.tokens[0]
    return samples


class Killed(BaseException):
    pass


class KilledWhileSaving(Recording):
    def save_model(self, output_dir, *arguments):
        super().save_model(output_dir, *arguments)
        if self.state.global_step == 3:
            os.truncate(os.path.join(output_dir, MODEL_FILE), 1000)
            raise Killed


@pytest.fixture
def incomplete(tmp_path):
    with pytest.raises(Killed):
        Job(kind=KilledWhileSaving).upstream(tmp_path)
    return tmp_path / "checkpoint-3"


class SavingAtOnce(Recording):
    def training_step(self, model, inputs):
        if not self.losses:
            ucx.save(os.path.join(self.args.output_dir, "loaded"), self.model, self.optimizer)
        return super().training_step(model, inputs)


def two_ranks_to_one(name):
    config = json.loads((UPSTREAM / name / "config.json").read_text())
    shape = {
        key: config[key] for key in ("vocab_size", "hidden_size", "intermediate_size", "tie_word_embeddings")
    }
    return Job({"max_steps": 4, "save_steps": 100}, lambda: Samples(64), shape, SavingAtOnce)


SQUARE = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64}
NOT_TRANSPOSED = Job({"save_to_hf": False, "max_steps": 3, "save_steps": 2}, model=SQUARE)
NOT_SKIPPING = Job({"ignore_data_skip": True, "max_steps": 4, "save_steps": 2}, same_samples)


def test_1_every_file_is_read_in_one_process(in_two_files, uninterrupted, tmp_path):
    assert_continues(NO_SAVES.ours(tmp_path, in_two_files), uninterrupted, 2)


@pytest.mark.parametrize("step", [2, 4], ids=["2 with later epochs", "3 at an epoch's boundary"])
def test_2_and_3_the_rng_state_is_restored_once_and_in_time(output, uninterrupted, step):
    """Fault 4, random numbers in the data, is the subject of test_exact.py."""
    assert_continues(NO_SAVES.ours(output, output / f"checkpoint-{step}"), uninterrupted, step)


@each_file
def test_5_a_flipped_bit_is_refused(output, name):
    with pytest.raises(ucx.CheckpointError, match=f"{name}.*checksum"):
        NO_SAVES.ours(output, with_flipped_bit(output / "checkpoint-2" / name))


def test_5_a_key_that_only_the_index_has_is_refused(unattached, tmp_path):
    key = drop_a_tensor(unattached)
    with pytest.raises(ucx.CheckpointError, match=f"the index lists '{key}'"):
        NO_SAVES.ours(tmp_path, unattached)


@on_paddleformers
def test_6_the_file_says_whether_its_weights_are_transposed(tmp_path):
    uninterrupted = NOT_TRANSPOSED.ours(tmp_path)
    assert_continues(NOT_TRANSPOSED.ours(tmp_path, tmp_path / "checkpoint-2"), uninterrupted, 2)


@pytest.mark.parametrize(
    ("pattern", "cause"), [("rng_state*", "RNG"), ("trainer_state.*", "trainer's state")]
)
def test_7_missing_state_is_an_error(unattached, tmp_path, pattern, cause):
    next(unattached.glob(pattern)).unlink()
    with pytest.raises(ucx.UcxError, match=f"{cause}.* is missing"):
        NO_SAVES.ours(tmp_path, unattached)


def test_7_a_seed_lets_a_job_continue_without_its_rng_state(output, tmp_path):
    for path in (output / "checkpoint-2").glob("*rng*"):
        path.unlink()
    with pytest.warns(RuntimeWarning, match="Reseeding from 3"):
        assert NO_SAVES.ours(tmp_path, output / "checkpoint-2", reseed=3).losses[0][0] == 2


def test_8_the_rng_state_is_restored_though_the_data_is_not_skipped(tmp_path):
    uninterrupted = NOT_SKIPPING.ours(tmp_path)
    assert_continues(NOT_SKIPPING.ours(tmp_path, tmp_path / "checkpoint-2"), uninterrupted, 2)


def test_9_an_incomplete_checkpoint_is_skipped(incomplete, uninterrupted, caplog):
    assert_continues(NO_SAVES.ours(incomplete.parent, True), uninterrupted, 2)
    assert f"Skipping {incomplete}" in caplog.text


def test_10_true_takes_the_newest_complete_checkpoint(output, uninterrupted):
    for step in 7, 8, 9:
        shutil.rmtree(output / f"checkpoint-{step}")
    flip_bit(output / "checkpoint-6" / MODEL_FILE, 100_000)
    assert_continues(Job().ours(output, True), uninterrupted, 5)
    assert ucx.latest(output) == output / "checkpoint-9"


@each_two_rank_sample
def test_11_and_12_all_that_two_ranks_saved_resumes_in_one_process(tmp_path, name):
    with pytest.warns(RuntimeWarning, match="world size changed from 2 to 1"):
        ours = two_ranks_to_one(name).ours(tmp_path, UPSTREAM / name)
    assert [step for step, _ in ours.losses] == [3]
    # PaddleFormers' sample is tied, and holds that parameter's state under both names.
    moments = ucx.load(UPSTREAM / name, "optimizer", lambda key: not (FORMERS and "lm_head" in key))
    assert_same(reference(tmp_path / "loaded", "optimizer"), weights(moments))
    stored = reference(UPSTREAM / name)
    linears = [key for key in stored if FORMERS and "proj" in key]
    assert_same(ours.first_weights, stored | {key: stored[key].T for key in linears})


def test_12_a_truncated_file_is_named(unattached, tmp_path):
    os.truncate(unattached / MODEL_FILE, 5000)
    with pytest.raises(ucx.CheckpointError, match=f"{MODEL_FILE}: the file is truncated"):
        NO_SAVES.ours(tmp_path, unattached)


@pytest.mark.slow
class TestUpstream:
    def test_1_reads_only_the_first_file(self, in_two_files, tmp_path):
        ours, theirs = (
            run(tmp_path, in_two_files).first_weights for run in (NO_SAVES.ours, NO_SAVES.upstream)
        )
        assert sum((theirs[key] == array).all() for key, array in ours.items()) == 5

    def test_2_paddleformers_rewinds_the_rng_at_every_epoch(self, output, uninterrupted):
        resumed = NO_SAVES.upstream(output, output / "checkpoint-2")
        assert resumed.losses[:2] == uninterrupted.losses[2:4]
        assert continues(resumed, uninterrupted, 2) != FORMERS

    def test_3_diverges_at_an_epochs_boundary(self, output, uninterrupted):
        assert not continues(NO_SAVES.upstream(output, output / "checkpoint-4"), uninterrupted, 4)

    @pytest.mark.parametrize("workers", [0, 2])
    def test_4_diverges_with_random_numbers_in_the_data(self, tmp_path, workers):
        job = Job(
            {"dataloader_num_workers": workers, "max_steps": 8, "save_steps": 6}, lambda: Samples(8, "global")
        )
        uninterrupted = job.upstream(tmp_path)
        assert not continues(job.upstream(tmp_path, tmp_path / "checkpoint-6"), uninterrupted, 6)

    @each_file
    def test_5_accepts_a_flipped_bit(self, output, name):
        assert (
            NO_SAVES.upstream(output, with_flipped_bit(output / "checkpoint-2" / name)).state.global_step == 9
        )

    def test_5_accepts_a_key_that_only_the_index_has(self, unattached, tmp_path):
        drop_a_tensor(unattached)
        assert NO_SAVES.upstream(tmp_path, unattached).state.global_step == 9

    @on_paddleformers
    def test_6_transposes_square_weights(self, tmp_path):
        NOT_TRANSPOSED.upstream(tmp_path)
        saved = reference(tmp_path / "checkpoint-2")
        key = next(key for key in saved if "o_proj" in key)
        assert_same(
            NOT_TRANSPOSED.upstream(tmp_path, tmp_path / "checkpoint-2").first_weights[key], saved[key].T
        )

    @pytest.mark.parametrize("pattern", ["rng_state*", "trainer_state.*"])
    def test_7_diverges_without_its_state(self, unattached, uninterrupted, tmp_path, pattern):
        next(unattached.glob(pattern)).unlink()
        assert not continues(NO_SAVES.upstream(tmp_path, unattached), uninterrupted, 2)

    def test_8_paddlenlp_restores_no_rng_state_if_it_skips_no_data(self, tmp_path):
        uninterrupted = NOT_SKIPPING.ours(tmp_path)
        assert (
            continues(NOT_SKIPPING.upstream(tmp_path, tmp_path / "checkpoint-2"), uninterrupted, 2) == FORMERS
        )

    def test_9_chooses_an_incomplete_checkpoint(self, incomplete):
        assert library.get_last_checkpoint(str(incomplete.parent)) == str(incomplete)
        with pytest.raises(Exception, match=r"(?i)metadata|invalid|deserializ|offset|size"):
            NO_SAVES.upstream(incomplete.parent, incomplete)

    def test_10_fails_on_true(self, output):
        with pytest.raises(TypeError):
            NO_SAVES.upstream(output, True)

    @each_two_rank_sample
    def test_11_and_12_fails_on_what_two_ranks_saved(self, tmp_path, name):
        if name == "nlp2-sh1":  # without an error: the moments of the second file start at zero
            two_ranks_to_one(name).upstream(tmp_path, UPSTREAM / name)
            loaded = reference(tmp_path / "loaded", "optimizer")
            assert 0 < sum(array.any() for key, array in loaded.items() if "moment1" in key) < 15
        else:
            with pytest.raises((AssertionError, ValueError), match=r"in state dict|scales|optimizer index"):
                two_ranks_to_one(name).upstream(tmp_path, UPSTREAM / name)

    def test_12_does_not_name_a_truncated_file(self, unattached, tmp_path):
        os.truncate(unattached / MODEL_FILE, 5000)
        with pytest.raises(ValueError, match="MetadataIncompleteBuffer") as failure:
            NO_SAVES.upstream(tmp_path, unattached)
        assert MODEL_FILE not in str(failure.value)
