"""Real trainers on a tiny model with dropout, in whichever of the two libraries is installed."""

import os
import random
from dataclasses import dataclass, field
from importlib import import_module
from importlib.util import find_spec

import numpy as np
import paddle

import paddle_ucx as ucx
from paddle_ucx.state.state_dict import all_weights
from tests.samples import assert_same
from tests.state.jobs import weights

LIBRARY = "paddlenlp" if find_spec("paddlenlp") else "paddleformers"
FORMERS = LIBRARY == "paddleformers"
library = import_module(f"{LIBRARY}.trainer")
models = import_module(f"{LIBRARY}.transformers")
import_module(f"{LIBRARY}.utils.log").logger.set_level("ERROR")

SHAPE = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
SHAPE |= {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 16}
ARGUMENTS = {"device": "cpu", "per_device_train_batch_size": 2, "learning_rate": 0.01, "seed": 7}
ARGUMENTS |= {"max_steps": 9, "save_steps": 1, "unified_checkpoint": True, "remove_unused_columns": False}
ARGUMENTS |= {"report_to": [], "disable_tqdm": True, "do_train": True}
FRESH_STATE = []
if FORMERS:
    SHAPE |= {"fuse_rms_norm": False, "fuse_swiglu": False, "apply_rope_fusion": False}
    SHAPE |= {"tie_word_embeddings": False, "_attn_implementation": "eager"}
    ARGUMENTS |= dict.fromkeys(["save_checkpoint_format", "load_checkpoint_format"], "unified_checkpoint")
    ARGUMENTS |= {"amp_master_grad": False, "split_param": False, "max_grad_norm": 0, "sharding": ""}
    # It calls this when accumulating, and the CPU refuses.
    paddle.device.synchronize = lambda device=None: None
# What each library saves by default: flex_checkpoint, or pickles.
DEFAULT_FORMAT = {"unified_checkpoint": False}
if FORMERS:
    DEFAULT_FORMAT |= dict.fromkeys(["save_checkpoint_format", "load_checkpoint_format"], "flex_checkpoint")
FORMATS = {"unified": {}, "default": DEFAULT_FORMAT}


class Samples(paddle.io.Dataset):
    """A map-style dataset. `noisy` names the generator that replaces a token of each sample."""

    def __init__(self, count=8, noisy=None):
        self.tokens = np.random.RandomState(0).randint(3, 64, (count, 9)).astype("int64")
        self.noisy, self.generator = noisy, np.random.default_rng(1)

    def __len__(self):
        return len(self.tokens)

    def __getitem__(self, index):
        tokens = self.tokens[index].copy()
        if self.noisy == "global":
            tokens[np.random.randint(8)] = random.randrange(64)
        elif self.noisy == "own":
            tokens[self.generator.integers(8)] = 3
        return {"input_ids": tokens[:-1], "labels": tokens[1:]}


class Causal(Samples):
    """Samples with a causal mask, which the plain model makes itself and the pipeline model does not."""

    def __getitem__(self, index):
        return super().__getitem__(index) | {"attention_mask": np.tri(8, dtype="float32")[None]}


class Stream(paddle.io.IterableDataset):
    """An iterable dataset with a shuffle buffer, whose order depends on the epochs before."""

    def __init__(self, samples):
        self.samples, self.epochs = samples, 0

    def __iter__(self):
        self.epochs += 1
        buffer = []
        for index in np.roll(range(len(self.samples)), self.epochs):
            buffer.append(self.samples[index])
            if len(buffer) > 2:
                yield buffer.pop(np.random.randint(3) if self.samples.noisy else 0)
        yield from buffer


def collate(samples):
    return {key: np.stack([sample[key] for sample in samples]) for key in samples[0]}


class Recording(library.Trainer):
    """A subclass, as users have them."""

    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.losses, self.epochs, self.first_weights = [], [], None

    def training_step(self, model, inputs):
        self.first_weights = self.first_weights or weights(self.model)
        loss = super().training_step(model, inputs)
        self.losses.append((self.state.global_step, loss.item()))
        self.epochs.append(self.state.epoch)
        return loss


class Restarting(Recording):
    """A trainer whose scheduler has counters that its state_dict leaves out."""

    def create_scheduler(self, num_training_steps):
        self.lr_scheduler = paddle.optimizer.lr.CosineAnnealingWarmRestarts(0.01, 3, 2)
        return self.lr_scheduler


class Rotating(Recording):
    """A trainer that rotates in one process, where PaddleNLP's does not."""

    def _save_checkpoint(self, *arguments, **named):
        super()._save_checkpoint(*arguments, **named)
        self._rotate_checkpoints(use_mtime=True, output_dir=self.args.output_dir)


BEST = {"evaluation_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
BEST |= {"metric_for_best_model": "loss", "greater_is_better": False}


class FirstIsBest(library.TrainerCallback):
    """A callback that makes each evaluation worse than the one before, and keeps the weights of each."""

    def __init__(self):
        self.seen = []

    def on_evaluate(self, args, state, control, metrics, model, **others):
        metrics["eval_loss"] = float(state.global_step)
        self.seen.append(weights(all_weights(model)))

    def assert_loaded(self, trainer):
        assert any((self.seen[0][key] != values).any() for key, values in self.seen[-1].items())
        assert_same(all_weights(trainer.model), self.seen[0])


def build_model(args=None, seed=7, lora=False, **shape):
    # PaddleNLP's Llama has no dropout, and PaddleFormers' Qwen2 needs paddlefleet.
    family = "Llama" if FORMERS else "Qwen2"
    config = getattr(models, f"{family}Config")(**SHAPE | shape, attention_dropout=0.3, use_cache=False)
    if args and not FORMERS and args.tensor_parallel_degree > 1:
        config.tensor_parallel_degree, config.tensor_parallel_rank = 2, args.tensor_parallel_rank
        config.tensor_parallel_output = False
    library.set_seed(7 if lora else seed)  # an adapter's checkpoint has no base weights
    model = getattr(models, f"{family}ForCausalLM")(config)
    if lora:
        peft = import_module(f"{LIBRARY}.peft")
        targets, degree = [".*o_proj.*", ".*up.*proj.*"], getattr(config, "tensor_parallel_degree", -1)
        options = {} if FORMERS else {"tensor_parallel_degree": degree}
        paddle.seed(seed)
        model = peft.LoRAModel(
            model, peft.LoRAConfig(target_modules=targets, r=2, lora_dropout=0.2, dtype="float32", **options)
        )
        model.mark_only_lora_as_trainable()
    return model


@dataclass
class Job:
    """A training that can be run many times, each as if in a new process."""

    arguments: dict = field(default_factory=dict)
    data: object = Samples
    model: dict = field(default_factory=dict)
    kind: type = Recording

    def trainer(self, output, seed=7, **arguments):
        args = library.TrainingArguments(output_dir=str(output), **ARGUMENTS | self.arguments | arguments)
        return self.kind(
            model=build_model(args, seed, **self.model),
            args=args,
            train_dataset=self.data(),
            eval_dataset=Samples(2, "global"),
            data_collator=collate,
        )

    def upstream(self, output, resume=None, **arguments):
        return self.run(
            lambda trainer: None, output, resume if resume in (None, True) else str(resume), **arguments
        )

    def ours(self, output, resume=None, reseed=None, allow=(), callbacks=(), **arguments):
        def prepare(trainer):
            for callback in callbacks:
                trainer.add_callback(callback)
            ucx.attach(trainer, reseed=reseed, allow=allow)

        return self.run(prepare, output, resume, **arguments)

    def run(self, prepare, output, resume=None, **arguments):
        # Paddle's generated names start anew, as in a new process. A resumed model starts with other weights.
        for state in FRESH_STATE:
            ucx.rng.restore(state)
        with paddle.utils.unique_name.guard():
            trainer = self.trainer(output, 8 if resume else 7, **arguments)
            prepare(trainer)
            trainer.train(resume_from_checkpoint=resume)
        return trainer


def checkpoints(output):
    return sorted(name for name in os.listdir(output) if "checkpoint" in name)


def continues(resumed, uninterrupted, step):
    return resumed.losses == [(at, loss) for at, loss in uninterrupted.losses if at >= step]


def assert_continues(resumed, uninterrupted, step):
    expected = [(at, loss) for at, loss in uninterrupted.losses if at >= step]
    assert resumed.losses == expected, f"from step {step}"
    assert_same(resumed.model.state_dict(), weights(uninterrupted.model))


def assert_resumes_exactly(job, output, steps=None):
    """`steps` is a list, or a slice of the saved steps. The first resumed run is resumed in its turn."""
    uninterrupted = job.ours(output / "uninterrupted")
    saved = sorted(int(name.split("-")[1]) for name in checkpoints(output / "uninterrupted"))
    steps = steps if isinstance(steps, list) else saved[steps or slice(None)]
    sources = [("uninterrupted", step) for step in steps] + [(f"uninterrupted{steps[0]}", steps[1])]
    for number, (run, step) in enumerate(sources):
        saving = {"save_strategy": "no"} if number else {}
        resumed = job.ours(output / f"{run}{step}", output / run / f"checkpoint-{step}", **saving)
        assert_continues(resumed, uninterrupted, step)
        assert resumed.epochs == uninterrupted.epochs[len(uninterrupted.epochs) - len(resumed.epochs) :]
        for name in "global_step", "epoch", "num_train_epochs":
            assert getattr(resumed.state, name) == getattr(uninterrupted.state, name), f"from step {step}"
    return uninterrupted
