"""Each fault of the stock trainers that docs/trainers.md lists, beside what an attached trainer does."""

import json
import os
import shutil

import pytest

import paddle_ucx as ucx
from tests.samples import INDEX, STOCK, assert_same, reference, write_checkpoint, write_file
from tests.trainers.runs import FORMERS, Job, Recording, Samples, assert_continues, continues, library
from tests.training.jobs import flip_bit, weights

SHARD = "model-00001-of-00001.safetensors"
LAYOUT = "pt" if FORMERS else "np"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """Four steps make an epoch."""
    output = tmp_path_factory.mktemp("whole")
    return Job().ours(output), output


@pytest.fixture
def whole(finished):
    return finished[0]


@pytest.fixture
def output(finished, tmp_path):
    return shutil.copytree(finished[1], tmp_path / "output")


def as_stock_wrote_it(folder):
    for path in folder.glob("ucx_*"):
        path.unlink()
    return folder


def differing(trainer, expected):
    return [key for key, array in expected.items() if (trainer.first_weights[key] != array).any()]


def test_1_every_shard_is_read_in_one_process(output, whole, tmp_path):
    folder = as_stock_wrote_it(output / "checkpoint-2")
    stored = list(reference(folder).items())
    (folder / SHARD).unlink()
    write_checkpoint(folder, dict(stored[:5]), dict(stored[5:]), layout=LAYOUT)
    ours = Job().ours(tmp_path / "ours", folder)
    assert_continues(ours, whole, 2)
    assert len(differing(Job().stock(tmp_path / "stock", folder), ours.first_weights)) == len(stored) - 5


def test_2_the_rng_is_restored_once_and_not_at_every_epoch(output, whole, tmp_path):
    stock = Job().stock(tmp_path / "stock", output / "checkpoint-2")
    assert stock.losses[:2] == whole.losses[2:4]
    assert continues(stock, whole, 2) != FORMERS
    assert_continues(Job().ours(tmp_path / "ours", output / "checkpoint-2"), whole, 2)


def test_3_a_resume_at_an_epoch_boundary_is_exact(output, whole, tmp_path):
    assert not continues(Job().stock(tmp_path / "stock", output / "checkpoint-4"), whole, 4)
    assert_continues(Job().ours(tmp_path / "ours", output / "checkpoint-4"), whole, 4)


@pytest.mark.parametrize("workers", [0, 2])
def test_4_random_numbers_in_the_data_resume(tmp_path, workers):
    job = Job({"dataloader_num_workers": workers, "max_steps": 8}, lambda: Samples(8, "global"))
    whole = job.stock(tmp_path / "stock")
    assert not continues(job.stock(tmp_path / "resumed", tmp_path / "stock" / "checkpoint-6"), whole, 6)
    whole = job.ours(tmp_path / "ours")
    assert_continues(job.ours(tmp_path / "resumed", tmp_path / "ours" / "checkpoint-6"), whole, 6)


@pytest.mark.parametrize("name", [SHARD, "optimizer-00001-of-00001.safetensors", "scheduler.pdparams"])
def test_5_a_flipped_bit_is_refused(output, tmp_path, name):
    path = output / "checkpoint-2" / name
    flip_bit(path, 8 * (path.stat().st_size - 4))
    assert Job().stock(tmp_path / "stock", path.parent).state.global_step == 9
    with pytest.raises(ucx.CheckpointError, match=f"{name}.*checksum"):
        Job().ours(tmp_path / "ours", path.parent)


def test_5_a_key_that_only_the_index_has_is_refused(output, tmp_path):
    folder = as_stock_wrote_it(output / "checkpoint-2")
    stored = reference(folder)
    key, _ = stored.popitem()
    write_file(folder / SHARD, stored, LAYOUT)
    assert key in json.loads((folder / INDEX).read_text())["weight_map"]
    assert Job().stock(tmp_path / "stock", folder).state.global_step == 9
    with pytest.raises(ucx.CheckpointError, match=f"the index lists '{key}'"):
        Job().ours(tmp_path / "ours", folder)


if FORMERS:

    def test_6_the_file_says_whether_its_weights_are_transposed(tmp_path):
        square = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64}
        job = Job({"save_to_hf": False, "max_steps": 3}, model=square)
        whole = job.ours(tmp_path)
        saved = reference(tmp_path / "checkpoint-2")
        key = next(key for key in saved if "o_proj" in key)
        assert_same(job.stock(tmp_path / "stock", tmp_path / "checkpoint-2").first_weights[key], saved[key].T)
        assert_continues(job.ours(tmp_path / "ours", tmp_path / "checkpoint-2"), whole, 2)


@pytest.mark.parametrize(
    ("pattern", "cause"), [("rng_state*", "RNG"), ("trainer_state.*", "trainer's state")]
)
def test_7_missing_state_is_an_error(output, whole, tmp_path, pattern, cause):
    folder = as_stock_wrote_it(output / "checkpoint-2")
    next(folder.glob(pattern)).unlink()
    assert not continues(Job().stock(tmp_path / "stock", folder), whole, 2)
    with pytest.raises(ucx.UcxError, match=f"{cause}.* is missing"):
        Job().ours(tmp_path / "ours", folder)


def test_7_a_seed_lets_a_job_go_on_without_its_rng_state(output, tmp_path):
    for path in (output / "checkpoint-2").glob("*rng*"):
        path.unlink()
    with pytest.warns(RuntimeWarning, match="Reseeding from 3"):
        assert Job().ours(tmp_path / "ours", output / "checkpoint-2", reseed=3).losses[0][0] == 2


def test_8_the_rng_is_restored_though_the_data_is_not_skipped(tmp_path):
    def same_samples():
        samples = Samples()
        samples.tokens[:] = samples.tokens[0]
        return samples

    job = Job({"ignore_data_skip": True, "max_steps": 4}, same_samples)
    whole = job.ours(tmp_path)
    assert continues(job.stock(tmp_path / "stock", tmp_path / "checkpoint-2"), whole, 2) == FORMERS
    assert_continues(job.ours(tmp_path / "ours", tmp_path / "checkpoint-2"), whole, 2)


class Killed(BaseException):
    pass


class KilledWhileSaving(Recording):
    def save_model(self, output_dir, *arguments):
        super().save_model(output_dir, *arguments)
        if self.state.global_step == 3:
            os.truncate(os.path.join(output_dir, SHARD), 1000)
            raise Killed


def test_9_a_torn_checkpoint_is_passed_over(whole, tmp_path, caplog):
    with pytest.raises(Killed):
        Job(kind=KilledWhileSaving).stock(tmp_path)
    chosen = library.get_last_checkpoint(str(tmp_path))
    assert chosen.endswith("checkpoint-3")
    with pytest.raises(Exception, match=r"(?i)metadata|invalid|deserializ|offset|size"):
        Job().stock(tmp_path, chosen)
    assert_continues(Job().ours(tmp_path, True), whole, 2)
    assert f"Passing over {chosen}" in caplog.text


def test_10_true_takes_the_newest_whole_checkpoint(output, whole):
    for step in 7, 8, 9:
        shutil.rmtree(output / f"checkpoint-{step}")
    with pytest.raises(TypeError):
        Job().stock(output, True)
    flip_bit(output / "checkpoint-6" / SHARD, 100_000)
    assert_continues(Job().ours(output, True), whole, 5)
    assert ucx.latest(output) == output / "checkpoint-9"


def two_ranks_to_one(name):
    config = json.loads((STOCK / name / "config.json").read_text())
    shape = {
        key: config[key] for key in ("vocab_size", "hidden_size", "intermediate_size", "tie_word_embeddings")
    }
    return Job({"max_steps": 4, "save_steps": 100}, lambda: Samples(64), shape, SavingAtOnce)


class SavingAtOnce(Recording):
    def training_step(self, model, inputs):
        if not self.losses:
            ucx.save(os.path.join(self.args.output_dir, "loaded"), self.model, self.optimizer)
        return super().training_step(model, inputs)


@pytest.mark.parametrize("name", ["pf2-O1"] if FORMERS else ["nlp2-tp", "nlp2-sh1", "nlp2-O1", "nlp2-O2"])
def test_11_and_12_what_two_ranks_saved_resumes_whole_in_one_process(tmp_path, name):
    job = two_ranks_to_one(name)
    if name == "nlp2-sh1":
        # Here stock does not fail: the moments of the second shard start at zero.
        job.stock(tmp_path / "stock", STOCK / name)
        loaded = reference(tmp_path / "stock" / "loaded", "optimizer")
        assert 0 < sum(array.any() for key, array in loaded.items() if "moment1" in key) < 15
    else:
        with pytest.raises((AssertionError, ValueError), match=r"in state dict|scales|optimizer index"):
            job.stock(tmp_path / "stock", STOCK / name)
    with pytest.warns(RuntimeWarning, match="world size changed from 2 to 1"):
        ours = job.ours(tmp_path, STOCK / name)
    assert [step for step, _ in ours.losses] == [3]
    # PaddleFormers' sample is tied, and holds that parameter's state under both names.
    moments = ucx.load(STOCK / name, "optimizer", lambda key: not (FORMERS and "lm_head" in key))
    assert_same(reference(tmp_path / "loaded", "optimizer"), weights(moments))
    stored = reference(STOCK / name)
    linears = [key for key in stored if FORMERS and "proj" in key]
    assert_same(ours.first_weights, stored | {key: stored[key].T for key in linears})


def test_12_a_truncated_shard_is_named(output, tmp_path):
    folder = as_stock_wrote_it(output / "checkpoint-2")
    os.truncate(folder / SHARD, 5000)
    with pytest.raises(Exception, match=r".") as stock:
        Job().stock(tmp_path / "stock", folder)
    assert SHARD not in str(stock.value)
    with pytest.raises(ucx.CheckpointError, match=f"{SHARD}: the file is truncated"):
        Job().ours(tmp_path / "ours", folder)
