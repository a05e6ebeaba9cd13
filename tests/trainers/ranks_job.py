"""One of two ranks. Fleet starts once in a process, so a launch runs all the cases of one layout."""

import gc
import os
import sys
import warnings
from functools import partial
from pathlib import Path
from unittest import mock

import paddle
import pytest
from paddle.distributed import fleet

import paddle_ucx as ucx
from paddle_ucx import cli
from paddle_ucx.checkpoint import audit, manifest
from paddle_ucx.training import frozen
from tests import gloo_gaps
from tests.samples import STOCK, assert_same
from tests.trainers import adapters, runs
from tests.trainers.runs import (
    FORMERS,
    Job,
    Samples,
    Stream,
    assert_continues,
    assert_resumes_from_every_checkpoint,
)
from tests.training.jobs import flip_bit, weights

LAYOUTS = {
    "data": {},
    "sharding": {
        "sharding": "stage1",
        "sharding_parallel_size" if FORMERS else "sharding_parallel_degree": 2,
    },
    "tensor": {"tensor_parallel_degree": 2},
}
gc.freeze()  # the trainers collect at each save, and would go through all that is imported
gloo_gaps.fill()
layout, output = sys.argv[1], Path(sys.argv[2])
rank, arguments = paddle.distributed.get_rank(), LAYOUTS[layout]
# Each run starts with the tracker's streams as a new process has them.
Job(arguments).trainer(output)
runs.FRESH_STATE.append(ucx.rng.capture())
# Four batches an epoch.
count = 8 if layout == "tensor" else 16


def on_rank_0(action):
    paddle.distributed.barrier()
    if not rank:
        action()
    paddle.distributed.barrier()


def exact_resumes():
    jobs = {
        "plain": Job(arguments, lambda: Samples(count, "global")),
        "accumulation": Job(
            arguments | {"gradient_accumulation_steps": 3}, lambda: Samples(2 * count, "global")
        ),
        "lora": Job(arguments, lambda: Samples(count), {"lora": True}),
        "iterable": Job(arguments, lambda: Stream(Samples(count, "global"))),
        "unmerged": Job(
            arguments | {"unified_checkpoint_config": "ignore_merge_optimizer"}, lambda: Samples(count)
        ),
    }
    if FORMERS:
        paddle.Tensor.cuda = lambda tensor: tensor  # its loader wants a GPU
    jobs["default format"] = Job(arguments | runs.DEFAULT_FORMAT, lambda: Samples(count))
    for name, job in jobs.items():
        print("CASE", name, flush=True)
        assert_resumes_from_every_checkpoint(job, output / name, [2, 4, 7])


def true_takes_the_same_whole_checkpoint_on_both():
    job, folder = Job(arguments | {"max_steps": 4}, lambda: Samples(count)), output / "newest"
    whole = job.ours(folder)
    # Only one rank reads this file through.
    on_rank_0(lambda: flip_bit(max((folder / "checkpoint-4").glob("optimizer*.safetensors")), 100_000))
    with pytest.raises(ucx.CheckpointError, match="checksum"):
        job.ours(folder, folder / "checkpoint-4")
    with pytest.raises(ucx.CheckpointError, match="rank 0 has 'checkpoint-1"):
        job.ours(folder, folder / f"checkpoint-{rank + 1}")
    assert_continues(job.ours(folder, True), whole, 3)


def async_saves_are_sealed_before_rotation():
    options = {"max_steps": 4, "save_total_limit": 1, "unified_checkpoint_config": "async_save"}
    job, folder, unsealed = Job(arguments | options, lambda: Samples(count)), output / "async", []

    class Watching(runs.library.TrainerCallback):
        def on_save(self, args, state, control, **others):
            unsealed.append((folder / f"checkpoint-{state.global_step}" / "ucx_unfinished").exists())
            assert state.global_step == 1 or ucx.latest(folder).name == f"checkpoint-{state.global_step - 1}"
            if state.global_step == 3:
                control.should_training_stop = True

    whole = Job(arguments, lambda: Samples(count)).ours(output / "sync", max_steps=4)
    job.run(lambda trainer: ucx.attach(trainer).add_callback(Watching()), folder)
    assert unsealed == [True] * 3
    assert [path.name for path in folder.glob("*checkpoint*")] == ["checkpoint-3"]
    assert_continues(job.ours(folder, True), whole, 3)


def callbacks_may_export_and_exit():
    class Exporting(runs.library.TrainerCallback):
        def on_save(self, args, state, control, **others):
            folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
            (folder / f"mine{rank}.json").write_text("{}")
            if not rank:  # as save_pretrained does
                for shard in folder.glob("model-*"):
                    shard.unlink()
                (folder / "model.safetensors").write_text("an export")
            if state.global_step == 2:
                sys.exit(3 * rank)

    job = Job(arguments | {"max_steps": 3}, lambda: Samples(count))
    whole = job.ours(output / "no callback")
    for name in "", "async_save":
        folder = output / f"exported {name}"
        with pytest.raises(SystemExit):
            job.ours(folder, callbacks=[Exporting()], unified_checkpoint_config=name)
        assert ucx.latest(folder) == folder / "checkpoint-2"
        for step in 1, 2:
            assert {"mine0.json", "mine1.json"} <= manifest.read(folder / f"checkpoint-{step}").files.keys()
            assert_continues(job.ours(output / "after export", folder / f"checkpoint-{step}"), whole, step)


def the_best_model_is_loaded_and_delivered():
    jobs = {name: Job(arguments | options, lambda: Samples(count)) for name, options in runs.FORMATS.items()}
    if layout == "data" and not FORMERS:
        jobs["vera"] = adapters.job_of("vera", "default")
    for name, job in jobs.items():
        best, final = runs.FirstIsBest(), output / "final" / name
        trainer = job.ours(output / "best" / name, callbacks=[best], max_steps=4, save_steps=2, **runs.BEST)
        best.assert_loaded(trainer)
        # Where only rank 0 writes, scripts often call it there alone.
        if not rank or layout == "tensor" or (FORMERS and name == "default"):
            trainer.save_model(str(final))
        paddle.distributed.barrier()
        assert manifest.read(final).files.keys() == audit.files_in(final).keys()
        assert cli.main(["verify", str(final)]) == 0


def an_adapter_knows_its_base_on_any_layout():
    """test_ranks.py has trained it in one process, on the base in this folder."""

    class Tuning(Job):
        def trainer(self, output, seed=7, **arguments):
            trainer = super().trainer(output, seed, **arguments)
            base = ucx.load(tuned / "base")
            for key, weight in trainer.model.model.state_dict().items():
                if key in base:
                    cut = [axis for axis, size in enumerate(weight.shape) if size != base[key].shape[axis]]
                    share = paddle.split(base[key], 2, cut[0])[rank] if cut else base[key]
                    weight.set_value(share + (changes[rank] if "embed" in key else 0))
            return trainer

    tuned, job = output / "tuned", Tuning(arguments, lambda: Samples(count), {"lora": True})
    changes, anew = (0, 0), {"ignore_load_lr_and_optim": True, "max_steps": 1}
    with mock.patch.object(frozen, "_hash_window", wraps=frozen._hash_window) as reading:
        trainer = job.ours(output / "same base", tuned / "checkpoint-1", **anew)
    # Once, and only by the first replica.
    expected = 0 if rank and layout != "tensor" else len(ucx.load(tuned / "base"))
    assert reading.call_count == expected
    ucx.save(output / "adapter", trainer.model)
    loaded = type(trainer.model).from_pretrained(runs.build_model(trainer.args), str(output / "adapter"))
    assert_same(loaded.get_trainable_state_dict(), weights(trainer.model.get_trainable_state_dict()))
    changes = (0, 1) if layout == "tensor" else (1, 1)
    with pytest.raises(ucx.CheckpointError, match="other frozen weights"):
        job.ours(output / "other base", tuned / "checkpoint-1", **anew)


def frozen_weights_are_saved_beside_the_masters():
    def prepare(trainer):
        trainer.model.get_input_embeddings().weight.stop_gradient = True
        ucx.attach(trainer).add_callback(Watching())

    class Watching(runs.library.TrainerCallback):
        def on_save(self, args, state, control, **others):
            seen.append(list(args.unified_checkpoint_config))

    seen, options = [], {"max_steps": 1, "unified_checkpoint_config": "skip_save_model_weight"}
    trainer = Job(arguments | options, lambda: Samples(count)).run(prepare, output / "masters")
    assert (seen, trainer.args.unified_checkpoint_config) == ([[]], ["skip_save_model_weight"])


def a_change_of_layout_warns_about_the_rng():
    job = Job({"max_steps": 4}, lambda: Samples(64))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        stock = job.stock(output / "stock", STOCK / "nlp2-tp")
    assert not [warning for warning in caught if "RNG" in str(warning.message)]
    with pytest.warns(RuntimeWarning, match="the topology changed"):
        assert_same(job.ours(output / "ours", STOCK / "nlp2-tp").first_weights, stock.first_weights)


def the_librarys_own_checkpoints_count_under_every_option():
    """The CPU has no 16-bit AdamW, so each rank makes its state without a step."""
    options = [[], ["skip_save_model_weight"], ["remove_master_weight"], ["ignore_merge_optimizer"]]
    options += [
        ["ignore_merge_optimizer", name] for name in ("skip_save_model_weight", "remove_master_weight")
    ]
    changes = [{"unified_checkpoint_config": config} for config in options]
    changes += [{"ignore_save_lr_and_optim": True}, runs.DEFAULT_FORMAT]
    if FORMERS:
        changes += [
            {"unified_checkpoint_config": options[3], "optim_shard_num": 2},
            {"save_rng_states": False},
        ]
    for number, change in enumerate(changes):
        folder = output / f"option{number}"
        trainer = Job(arguments).trainer(folder)
        vars(trainer.args).update(change, bf16=True)
        own = trainer.model.to(dtype="bfloat16").parameters()[rank::2]
        trainer.optimizer = paddle.optimizer.AdamW(parameters=own, multi_precision=True)
        trainer.optimizer._create_accumulators(paddle.static.default_main_program().global_block(), own)
        trainer.create_scheduler(10)
        trainer.dp_group = fleet.get_hybrid_communicate_group().get_data_parallel_group()
        trainer.state.global_step = 1
        trainer._save_checkpoint(trainer.model)
        paddle.distributed.barrier()
        assert ucx.latest(folder) == folder / "checkpoint-1", change
        for last in sorted(folder.rglob("optimizer*"), key=lambda path: path.stat().st_size)[-1:]:
            if last.is_file():
                on_rank_0(partial(os.truncate, last, 100))
                with pytest.raises(ucx.CheckpointError, match="truncated"):
                    ucx.latest(folder)


def a_new_rank_takes_the_schedules_counters_from_the_first():
    job = Job({"max_steps": 5, "save_steps": 9}, lambda: Samples(count), kind=runs.Restarting)
    with pytest.warns(RuntimeWarning, match="world size changed"):
        grown = job.ours(output / "grown", output / "alone" / "checkpoint-4")
    assert (grown.lr_scheduler.T_cur, grown.lr_scheduler.T_i) == (2, 6)


def the_models_own_mappings_serve_resume_and_from_pretrained():
    share = fleet.get_hybrid_communicate_group().get_model_parallel_rank()
    options = {"tensor_parallel_degree": 2, "tensor_parallel_rank": share}
    expected = runs.models.Qwen2ForCausalLM.from_pretrained(str(STOCK / "nlp2-tp"), **options)
    with ucx.fast_loading():
        assert_same(
            type(expected).from_pretrained(str(STOCK / "nlp2-tp"), **options).state_dict(), weights(expected)
        )
    model = type(expected)(expected.config)
    ucx.resume(STOCK / "nlp2-tp", model)
    assert_same(model.state_dict(), weights(expected))
    fused = Job(arguments, model={"fuse_attention_ffn": True, "fuse_attention_qkv": True})
    assert_resumes_from_every_checkpoint(fused, output / "fused", [2, 4])


exact_resumes()
print("CASE true", flush=True)
true_takes_the_same_whole_checkpoint_on_both()
print("CASE async", flush=True)
async_saves_are_sealed_before_rotation()
print("CASE fine-tuning", flush=True)
the_best_model_is_loaded_and_delivered()
an_adapter_knows_its_base_on_any_layout()
frozen_weights_are_saved_beside_the_masters()
print("CASE rest", flush=True)
if layout == "data":
    callbacks_may_export_and_exit()
if layout == "data" and not FORMERS:
    a_change_of_layout_warns_about_the_rng()
if layout == "data":
    a_new_rank_takes_the_schedules_counters_from_the_first()
if layout == "sharding":
    the_librarys_own_checkpoints_count_under_every_option()
if layout == "tensor":
    the_models_own_mappings_serve_resume_and_from_pretrained()
print("every case passed")
