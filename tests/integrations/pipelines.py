"""What the trainers' pipeline jobs share, in whichever of the two libraries is installed."""

import faulthandler
import gc
import json
import sys
import tempfile
import zlib
from pathlib import Path

import numpy as np
import paddle

import paddle_ucx as ucx
from paddle_ucx.backend import ranks
from paddle_ucx.backend.layers import is_tensor_parallel
from paddle_ucx.pipeline.runtime.model import DualPipeV
from tests.integrations.runs import ARGUMENTS, FORMERS, FRESH_STATE, Samples, collate, library
from tests.samples import assert_same, noise, reference
from tests.state.jobs import weights

MICRO_BATCHES, LAST = 4, "checkpoint-4"
TRAINING = {"gradient_accumulation_steps": MICRO_BATCHES, "max_steps": 4, "save_steps": 2, "logging_steps": 1}
TRAINING |= {"evaluation_strategy": "steps", "eval_steps": 2}
# PaddleFormers gathers an evaluation's micro-batches, and PaddleNLP cuts them from one batch.
TRAINING |= {"per_device_eval_batch_size": 2 if FORMERS else 2 * MICRO_BATCHES}
# With the usual epsilon Adam blows a gradient that is only rounding error up to a uninterrupted step.
TRAINING |= {"adam_epsilon": 1e-3, "warmup_steps": 1}
# PaddleFormers clips a pipeline's gradients only with amp_master_grad, which needs 16-bit weights.
TRAINING |= {"max_grad_norm": 0 if FORMERS else 0.05}


class Padded(Samples):
    """Samples with an attention mask, which must reach every stage."""

    def __getitem__(self, index):
        return super().__getitem__(index) | {
            "attention_mask": (np.arange(8) != 1 + index % 7).astype("int64")
        }


class InOrder(library.Trainer):
    """A trainer that does not shuffle, since one process shuffles in another way than several."""

    def _get_train_sampler(self):
        return paddle.io.BatchSampler(self.train_dataset, batch_size=self.args.per_device_train_batch_size)


class Log(library.TrainerCallback):
    def __init__(self):
        self.lines = []

    def on_log(self, args, state, control, logs, **others):
        self.lines += [
            [state.global_step, name, logs[name]] for name in ("loss", "eval_loss") if name in logs
        ]


def arguments(output, **more):
    device = paddle.get_device().partition(":")[0]
    return library.TrainingArguments(
        output_dir=str(output), **ARGUMENTS | TRAINING | {"device": device} | more
    )


def start_fleet(**options):
    """Once in each rank. The training arguments start it."""
    if paddle.get_device() == "cpu":
        ucx.pipeline.prepare()
    with tempfile.TemporaryDirectory() as folder:
        arguments(folder, **options)
    library.set_seed(7)
    FRESH_STATE[:] = [ucx.rng.capture()]


def as_in_a_new_process():
    ucx.rng.restore(FRESH_STATE[0])  # with the tracker's streams
    paddle.utils.unique_name.switch()


def with_known_weights(model):
    """A stage's own initial weights depend on its rank. Of a tied weight's names, the embedding's counts."""
    for key, tensor in sorted(model.state_dict().items(), key=lambda item: "lm_head" not in item[0]):
        peers, shape = ranks.tensor_parallel_group(), list(tensor.shape)
        axis, parts = (tensor.split_axis, len(peers)) if is_tensor_parallel(tensor) else (0, 1)
        shape[axis] *= parts
        shards = np.split(0.3 * noise(*shape, seed=zlib.crc32(key.encode())), parts, axis)
        tensor.set_value(paddle.to_tensor(shards[peers.index(ranks.rank()) % parts]).astype(tensor.dtype))
    return model


def trainer(model, args, data, kind=library.Trainer, eval_data=None, collate=collate):
    """Its `logged` has the step, the name and the value of each loss that it logs."""
    log, datasets = Log(), {"train_dataset": data, "eval_dataset": eval_data or type(data)(8)}
    created = kind(model=model, args=args, data_collator=collate, callbacks=[log], **datasets)
    created.logged = log.lines
    return created


def train(trainer, checkpoint=None, schedule=DualPipeV):
    ucx.attach(trainer).train(resume_from_checkpoint=checkpoint)
    assert type(trainer.model_wrapped) is schedule
    return trainer


def after(step, logged):
    later = [line for line in logged if line[0] > step]
    assert later
    return later


def assert_resumes(build, output, steps, schedule=DualPipeV, **options):
    uninterrupted = train(build(output, **options), None, schedule)
    for step in steps:
        checkpoint = output / f"checkpoint-{step}"
        again = train(build(output / f"from{step}", seed=8, **options), checkpoint, schedule)
        assert after(step, again.logged) == after(step, uninterrupted.logged), f"from step {step}"
        assert_same(again.model.state_dict(), weights(uninterrupted.model))


def stored(folder, part):
    """GPT's head is its embedding, which a pipeline stores under one name and a plain model under both."""
    arrays = reference(Path(folder), part)
    tied = "lm_head" if FORMERS else "gpt.embeddings.word_embeddings"
    return {key.replace("lm_head", tied): array for key, array in arrays.items()}


def assert_trained_alike(logged, output, one_process, since=-1, tolerance=1e-4):
    """`one_process` is an unattached trainer of the plain model."""
    wanted = after(since, one_process.logged)
    assert [line[:2] for line in logged] == [line[:2] for line in wanted]
    np.testing.assert_allclose([line[2] for line in logged], [line[2] for line in wanted], tolerance / 100)
    for part in "model", "optimizer":
        ours, theirs = (stored(Path(folder) / LAST, part) for folder in (output, one_process.args.output_dir))
        assert ours
        assert ours.keys() == theirs.keys()
        for key, expected in theirs.items():
            most = tolerance * (abs(expected).max() + 1e-5)
            np.testing.assert_allclose(ours[key].astype("float32"), expected, 0, most, err_msg=key)


def run_cases(cases):
    """The main function of a script that takes FOLDER CASE... Each case's result goes to FOLDER/CASE.RANK."""
    folder, names = Path(sys.argv[1]), sys.argv[2:]
    gc.freeze()  # the trainers collect at each save, and would go through all that is imported
    for name in names:
        faulthandler.dump_traceback_later(150, exit=True)
        (folder / f"{name}.{paddle.distributed.get_rank()}").write_text(
            json.dumps(cases[name](folder / name))
        )


def result(folder, case):
    """Both ranks must have it."""
    first, second = (json.loads((folder / f"{case}.{rank}").read_text()) for rank in (0, 1))
    assert first == second
    return first
