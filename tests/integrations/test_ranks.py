"""Attached trainers on two ranks."""

import os
import sys
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import paddle
import pytest
from paddle.distributed import fleet, get_rank

import paddle_ucx as ucx
from paddle_ucx import cli
from paddle_ucx.checkpoint import audit, manifest
from paddle_ucx.distributed.coordinator import current_coordinator
from paddle_ucx.state import frozen, verification
from tests.integrations import adapters, layouts, runs
from tests.integrations.layouts import DATA, MAIN, SHARDING, TENSOR, on_layouts
from tests.integrations.matrices import MAIN_FORMAT, slow_except
from tests.integrations.runs import (
    FORMATS,
    FORMERS,
    Job,
    Samples,
    Stream,
    assert_continues,
    assert_resumes_exactly,
)
from tests.launching import runs_on
from tests.processes import python
from tests.samples import UPSTREAM, assert_same
from tests.state.jobs import flip_bit, weights

pytestmark = pytest.mark.mainly_paddlenlp
QUICK = [MAIN] if FORMERS else [MAIN, TENSOR]


@pytest.fixture
def layout(current_job):
    return current_job.arguments["layout"]


@pytest.fixture
def count(layout):
    """The samples that make four batches an epoch."""
    return 8 if layout == "tensor" else 16


@pytest.fixture
def job_with(layout, count):
    def make(data=lambda: Samples(count), model=None, **arguments):
        return Job(layouts.ARGUMENTS[layout] | arguments, data, model or {})

    return make


def on_rank0(action):
    current_coordinator().run_on_rank0("test", lambda: action() and None)


def in_one_process(function, folder):
    script = f"from {__name__} import *; {function.__name__}(Path({str(folder)!r}))"
    on_rank0(lambda: python("-c", script))


@on_layouts(*QUICK)
@pytest.mark.also_paddleformers
@pytest.mark.parametrize("name", slow_except(FORMATS, MAIN_FORMAT))
def test_each_format_resumes_exactly(job_with, count, tmp_path, name):
    job = job_with(lambda: Samples(count, "global"), max_steps=6, **FORMATS[name])
    uninterrupted = job.ours(tmp_path / "uninterrupted", save_steps=2)
    for step in 2, 4:
        folder = tmp_path / "uninterrupted" / f"checkpoint-{step}"
        assert_continues(job.ours(tmp_path / "resumed", folder, save_steps=9), uninterrupted, step)


@on_layouts()
@pytest.mark.parametrize("case", ["plain", "accumulation", "lora", "iterable", "unmerged", "default"])
def test_a_resumed_run_resumes_exactly_too(job_with, count, tmp_path, case):
    jobs = {
        "plain": job_with(lambda: Samples(count, "global")),
        "accumulation": job_with(lambda: Samples(2 * count, "global"), gradient_accumulation_steps=3),
        "lora": job_with(model={"lora": True}),
        "iterable": job_with(lambda: Stream(Samples(count, "global"))),
        "unmerged": job_with(unified_checkpoint_config="ignore_merge_optimizer"),
        "default": job_with(**FORMATS["default"]),
    }
    assert_resumes_exactly(jobs[case], tmp_path, [2, 4, 7])


class OwnLoaderOnRank1(runs.Recording):
    def get_train_dataloader(self):
        if get_rank() == 0:
            return super().get_train_dataloader()
        batch = runs.collate([self.train_dataset[0]] * 2)
        return [{key: paddle.to_tensor(values) for key, values in batch.items()} for _ in range(4)]


@on_layouts(MAIN)
def test_ranks_with_different_kinds_of_loader_resume_together(job_with, tmp_path):
    job = replace(job_with(max_steps=6, save_steps=2, evaluation_strategy="epoch"), kind=OwnLoaderOnRank1)
    uninterrupted = job.ours(tmp_path)
    for step in 2, 4, 6:  # within an epoch, before its evaluation, and finished
        resumed = job.ours(tmp_path, tmp_path / f"checkpoint-{step}", save_steps=9)
        assert_continues(resumed, uninterrupted, step)


@on_layouts(MAIN)
def test_both_ranks_skip_a_checkpoint_that_one_finds_damaged(job_with, tmp_path):
    job = job_with(max_steps=3)
    uninterrupted = job.ours(tmp_path)
    on_rank0(lambda: flip_bit(max((tmp_path / "checkpoint-3").glob("optimizer*.safetensors")), 100_000))
    with pytest.raises(ucx.CheckpointError, match="checksum"):
        job.ours(tmp_path, tmp_path / "checkpoint-3")
    with pytest.raises(ucx.CheckpointError, match="rank 0 has 'checkpoint-1"):
        job.ours(tmp_path, tmp_path / f"checkpoint-{get_rank() + 1}")
    assert_continues(job.ours(tmp_path, True), uninterrupted, 2)


@on_layouts(MAIN)
def test_a_trainers_ranks_split_the_search_and_latest_needs_only_one(job_with, tmp_path):
    job = job_with(max_steps=1)
    job.ours(tmp_path)
    essential = audit.essential_files(manifest.read(tmp_path / "checkpoint-1"))
    with mock.patch.object(verification, "check_ranges", wraps=verification.check_ranges) as check:
        job.ours(tmp_path, True)
        searched = [piece.name for piece in check.call_args_list[0].args[1]]
        by_rank = current_coordinator().all_gather("test", searched)
        assert all(by_rank)
        assert sorted(by_rank[0] + by_rank[1]) == sorted(essential)
        if get_rank() == 1:
            check.reset_mock()
            assert ucx.latest(tmp_path) == tmp_path / "checkpoint-1"
            assert {piece.name for call in check.call_args_list for piece in call.args[1]} == set(essential)


@on_layouts(MAIN)
def test_async_saves_are_committed_before_the_rotation(job_with, tmp_path):
    class Watching(runs.library.TrainerCallback):
        def on_save(self, args, state, control, **others):
            unfinished.append((folder / f"checkpoint-{state.global_step}" / "ucx_unfinished").exists())
            assert state.global_step == 1 or ucx.latest(folder).name == f"checkpoint-{state.global_step - 1}"
            if state.global_step == 3:
                control.should_training_stop = True

    job = job_with(max_steps=4, save_total_limit=1, unified_checkpoint_config="async_save")
    folder, unfinished = tmp_path / "async", []
    uninterrupted = job_with(max_steps=4, save_steps=9).ours(tmp_path / "sync")
    job.ours(folder, callbacks=[Watching()])
    assert unfinished == [True] * 3
    assert [path.name for path in folder.glob("*checkpoint*")] == ["checkpoint-3"]
    assert_continues(job.ours(folder, True, save_steps=9), uninterrupted, 3)


@on_layouts(MAIN)
@pytest.mark.parametrize("option", slow_except(["", "async_save"], "async_save"))
def test_callbacks_may_export_and_exit(job_with, tmp_path, option):
    class Exporting(runs.library.TrainerCallback):
        def on_save(self, args, state, control, **others):
            folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
            (folder / f"mine{get_rank()}.json").write_text("{}")
            if not get_rank():  # as save_pretrained does
                for file in folder.glob("model-*"):
                    file.unlink()
                (folder / "model.safetensors").write_text("an export")
            if state.global_step == 2:
                sys.exit(3 * get_rank())

    job, output = job_with(max_steps=3), tmp_path / "exported"
    uninterrupted = job.ours(tmp_path / "no callback", save_steps=9)
    with pytest.raises(SystemExit):
        job.ours(output, callbacks=[Exporting()], unified_checkpoint_config=option)
    assert ucx.latest(output) == output / "checkpoint-2"
    for step in 1, 2:
        folder = output / f"checkpoint-{step}"
        assert {"mine0.json", "mine1.json"} <= manifest.read(folder).files.keys()
        assert_continues(job.ours(tmp_path / "resumed", folder, save_steps=9), uninterrupted, step)


def assert_best_is_loaded_and_delivered(job, output, is_collective):
    best, final = runs.FirstIsBest(), output / "final"
    trainer = job.ours(output / "run", callbacks=[best], max_steps=4, save_steps=2, **runs.BEST)
    best.assert_loaded(trainer)
    # Where only rank 0 writes, scripts often call it there alone.
    if is_collective or not get_rank():
        trainer.save_model(str(final))
    current_coordinator().barrier("test")
    assert manifest.read(final).files.keys() == audit.files_in(final).keys()
    assert cli.main(["verify", str(final)]) == 0


@on_layouts(*QUICK)
@pytest.mark.also_paddleformers
@pytest.mark.parametrize("name", slow_except(FORMATS, MAIN_FORMAT))
def test_the_best_model_is_loaded_and_delivered(job_with, layout, tmp_path, name):
    is_collective = layout == "tensor" or (FORMERS and name == "default")
    assert_best_is_loaded_and_delivered(job_with(**FORMATS[name]), tmp_path, is_collective)


def train_an_adapter(folder):
    Job({"max_steps": 1}, model={"lora": True}).ours(folder)
    ucx.save(folder / "base", runs.build_model())


@on_layouts()
def test_an_adapter_recognizes_its_base_at_another_layout(layout, count, tmp_path):
    class Tuning(Job):
        def trainer(self, output, seed=7, **arguments):
            trainer = super().trainer(output, seed, **arguments)
            for key, weight in trainer.model.model.state_dict().items():
                if key in base:
                    axes = [axis for axis, size in enumerate(weight.shape) if size != base[key].shape[axis]]
                    shard = paddle.split(base[key], 2, axes[0])[get_rank()] if axes else base[key]
                    weight.set_value(shard + (changes[get_rank()] if "embed" in key else 0))
            return trainer

    in_one_process(train_an_adapter, tmp_path / "tuned")
    base, checkpoint = ucx.load(tmp_path / "tuned" / "base"), tmp_path / "tuned" / "checkpoint-1"
    job = Tuning(layouts.ARGUMENTS[layout], lambda: Samples(count), {"lora": True})
    changes, anew = (0, 0), {"ignore_load_lr_and_optim": True, "max_steps": 1}
    with mock.patch.object(frozen, "_hash_window", wraps=frozen._hash_window) as hashing:
        trainer = job.ours(tmp_path / "same base", checkpoint, **anew)
    # Once, and only by the first replica.
    assert hashing.call_count == (0 if get_rank() and layout != "tensor" else len(base))
    ucx.save(tmp_path / "adapter", trainer.model)
    loaded = type(trainer.model).from_pretrained(runs.build_model(trainer.args), str(tmp_path / "adapter"))
    assert_same(loaded.get_trainable_state_dict(), weights(trainer.model.get_trainable_state_dict()))
    changes = (0, 1) if layout == "tensor" else (1, 1)
    with pytest.raises(ucx.CheckpointError, match="other frozen weights"):
        job.ours(tmp_path / "other base", checkpoint, **anew)


@on_layouts(MAIN)
def test_frozen_weights_are_saved_beside_the_masters(job_with, tmp_path):
    class Watching(runs.library.TrainerCallback):
        def on_save(self, args, state, control, **others):
            seen.append(list(args.unified_checkpoint_config))

    def prepare(trainer):
        trainer.model.get_input_embeddings().weight.stop_gradient = True
        ucx.attach(trainer).add_callback(Watching())

    seen = []
    trainer = job_with(max_steps=1, unified_checkpoint_config="skip_save_model_weight").run(prepare, tmp_path)
    assert (seen, trainer.args.unified_checkpoint_config) == ([[]], ["skip_save_model_weight"])


UNMERGED, NO_WEIGHTS, NO_MASTERS = "ignore_merge_optimizer", "skip_save_model_weight", "remove_master_weight"
CONFIGS = [], [NO_WEIGHTS], [NO_MASTERS], [UNMERGED], [UNMERGED, NO_WEIGHTS], [UNMERGED, NO_MASTERS]
OPTIONS = {"+".join(config) or "unified": {"unified_checkpoint_config": config} for config in CONFIGS}
OPTIONS |= {"no_optimizer": {"ignore_save_lr_and_optim": True}, "default": FORMATS["default"]}
if FORMERS:
    OPTIONS |= {"pieces": OPTIONS[UNMERGED] | {"optim_shard_num": 2}, "no_rng": {"save_rng_states": False}}


@runs_on(SHARDING)
@pytest.mark.parametrize("option", OPTIONS)
def test_the_librarys_own_checkpoint_is_complete_until_it_is_truncated(job_with, tmp_path, option):
    """The CPU has no 16-bit AdamW, so each rank makes its state without a step."""
    trainer = job_with().trainer(tmp_path)
    vars(trainer.args).update(OPTIONS[option], bf16=True)
    parameters = trainer.model.to(dtype="bfloat16").parameters()[get_rank() :: 2]
    trainer.optimizer = paddle.optimizer.AdamW(parameters=parameters, multi_precision=True)
    trainer.optimizer._create_accumulators(paddle.static.default_main_program().global_block(), parameters)
    trainer.create_scheduler(10)
    trainer.dp_group = fleet.get_hybrid_communicate_group().get_data_parallel_group()
    trainer.state.global_step = 1
    trainer._save_checkpoint(trainer.model)
    current_coordinator().barrier("test")
    assert ucx.latest(tmp_path) == tmp_path / "checkpoint-1"
    files = [path for path in tmp_path.rglob("*") if path.is_file() and "/optimizer" in str(path)]
    assert bool(files) == (option != "no_optimizer")
    if files:
        on_rank0(partial(os.truncate, max(files, key=lambda path: path.stat().st_size), 100))
        with pytest.raises(ucx.CheckpointError, match="truncated"):
            ucx.latest(tmp_path)


def train_with_restarts(folder):
    Job({"max_steps": 4, "save_steps": 4}, kind=runs.Restarting).ours(folder)


@runs_on(slow=[DATA])
def test_a_new_rank_takes_the_schedulers_counters_from_the_first(tmp_path):
    in_one_process(train_with_restarts, tmp_path / "alone")
    job = Job({"max_steps": 5, "save_steps": 9}, lambda: Samples(16), kind=runs.Restarting)
    with pytest.warns(RuntimeWarning, match="world size changed"):
        grown = job.ours(tmp_path / "grown", tmp_path / "alone" / "checkpoint-4")
    assert (grown.lr_scheduler.T_cur, grown.lr_scheduler.T_i) == (2, 6)


if not FORMERS:

    @runs_on(slow=[DATA])
    def test_the_best_vera_adapter_reaches_every_replica(tmp_path):
        assert_best_is_loaded_and_delivered(adapters.job_of("vera", "default"), tmp_path, is_collective=False)

    @runs_on(slow=[DATA])
    def test_a_change_of_layout_warns_about_the_rng(tmp_path):
        job = Job({"max_steps": 4}, lambda: Samples(64))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            upstream = job.upstream(tmp_path / "upstream", UPSTREAM / "nlp2-tp")
        assert not [warning for warning in caught if "RNG" in str(warning.message)]
        with pytest.warns(RuntimeWarning, match="the topology changed"):
            assert_same(
                job.ours(tmp_path / "ours", UPSTREAM / "nlp2-tp").first_weights, upstream.first_weights
            )

    def tensor_parallel_qwen():
        options = {"tensor_parallel_degree": 2, "tensor_parallel_rank": get_rank()}
        return runs.models.Qwen2ForCausalLM.from_pretrained(str(UPSTREAM / "nlp2-tp"), **options)

    @runs_on(TENSOR)
    def test_the_models_own_mappings_serve_resume_and_fast_loading():
        expected = tensor_parallel_qwen()
        with ucx.fast_loading():
            assert_same(tensor_parallel_qwen().state_dict(), weights(expected))
        ucx.resume(UPSTREAM / "nlp2-tp", model := type(expected)(expected.config))
        assert_same(model.state_dict(), weights(expected))

    @runs_on(TENSOR)
    def test_slices_give_each_rank_what_from_pretrained_does():
        expected = tensor_parallel_qwen()
        columns = ["*.q_proj.*", "*.k_proj.*", "*.v_proj.*", "*.gate_proj.*", "*.up_proj.*", "lm_head.*"]
        rows = ["*.o_proj.weight", "*.down_proj.weight", "*.embed_tokens.*"]
        slices = dict.fromkeys(columns, ucx.Slice.column(get_rank(), 2))
        slices |= dict.fromkeys(rows, ucx.Slice.row(get_rank(), 2))
        report = ucx.load_into(model := type(expected)(expected.config), UPSTREAM / "nlp2-tp", slices=slices)
        assert (len(report.loaded_keys), model.lm_head.weight.shape) == (15, [16, 32])
        assert_same(model.state_dict(), weights(expected))

    @runs_on(TENSOR)
    def test_fused_weights_resume_exactly(job_with, tmp_path):
        job = job_with(
            model={"fuse_attention_ffn": True, "fuse_attention_qkv": True}, max_steps=4, save_steps=2
        )
        uninterrupted = job.ours(tmp_path)
        assert_continues(job.ours(tmp_path / "resumed", tmp_path / "checkpoint-2"), uninterrupted, 2)
