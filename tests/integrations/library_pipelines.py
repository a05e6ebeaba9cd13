"""The libraries' own pipeline models under `use_dualpipev`, beside their plain twins in one process."""

from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import NamedTuple

import numpy as np
import paddle
import pytest

import paddle_ucx as ucx
from tests.integrations import families, pipelines
from tests.integrations.runs import FORMERS, LIBRARY, SHAPE, Samples, models

# With no word of DualPipeV: the models alone choose it.
PIPELINE = {"pipeline_model_parallel_size" if FORMERS else "pipeline_parallel_degree": 2}
SIZES = SHAPE | {"num_hidden_layers": 4, "use_cache": False}
TIED = {"tie_word_embeddings": True}
GPT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}


class Fields(Samples):
    """Samples with the fields that collators add."""

    def __init__(self, count, fields=()):
        super().__init__(count)
        self.fields = fields

    def __getitem__(self, index):
        sample, visible = super().__getitem__(index), np.arange(8) != 1 + index % 7
        extras = {
            "padding": {"attention_mask": visible.astype("int64")},
            "square": {"attention_mask": (np.tri(8, dtype=bool) & visible)[None]},
            "positions": {"position_ids": np.arange(8) * 2 % (5 + index % 4)},
        }
        return sample | {key: value for name in self.fields for key, value in extras[name].items()}


class Preferences(Samples):
    """A chosen and a rejected answer of three tokens each, after a prompt of two."""

    def __getitem__(self, index):
        tokens, part = super().__getitem__(index), np.array([0, 0, 1, 1, 1, 2, 2, 2])
        answers = {"chosen_labels": part == 1, "rejected_labels": part == 2}
        answers = {"response_labels": part > 0} if FORMERS else answers
        visible = np.tri(8, dtype=bool) & ((part[None] == 0) | (part[None] == part[:, None]))
        return {
            "input_ids": tokens["input_ids"],
            "position_ids": np.array([0, 1, 2, 3, 4, 2, 3, 4]),
            "attention_mask": visible[None].astype("float32"),
            **{name: tokens["labels"] * is_part for name, is_part in answers.items()},
        }


def collate_preferences(samples):
    batch = {key: np.stack([sample[key] for sample in samples]) for key in samples[0]}
    return batch | {"response_indexs": np.array([[row, 2, 5, 8] for row in range(len(samples))])}


class Case(NamedTuple):
    family: str
    config: dict = {}  # noqa: RUF012
    fields: tuple = ()
    recompute: bool = False
    lora: str | None = None  # the pattern of the layers that get an adapter
    dpo: bool = False
    cut: dict = {}  # the arguments of use_dualpipev  # noqa: RUF012
    attach: bool | dict = True  # or its dualpipev=


MASKED = "padding", "positions"
# Only the model's first layer is trained, so that the second rank is all frozen.
FIRST_LAYER = r"(0\.1|.*layers\.0)\..*(q_proj|qkv_proj)"
SAMPLE = {key: np.stack([value] * 2) for key, value in Fields(1, MASKED)[0].items()}
CASES = {
    "llama": Case("Llama", fields=MASKED),
    "llama, tied, recompute": Case("Llama", TIED, ("square",), recompute=True),
    "llama, positions alone, 5 layers": Case("Llama", {"num_hidden_layers": 5}, ("positions",)),
    "llama, no mask, 2 layers, not attached": Case("Llama", {"num_hidden_layers": 2}, attach=False),
    "llama, measured": Case("Llama", TIED, MASKED, cut={"sample": SAMPLE}, attach={"max_activations": 8}),
    "llama, lora": Case("Llama", TIED, MASKED, recompute=True, lora=".*(q|v|qkv)_proj"),
    "llama, lora on one rank": Case("Llama", fields=MASKED, lora=FIRST_LAYER),
    "llama, dpo": Case("Llama", dpo=True, cut={"sample": collate_preferences([Preferences()[0]] * 2)}),
    "llama, dpo with lora": Case("Llama", TIED, lora=".*(q|v|qkv)_proj", dpo=True),
    "qwen2": Case("Qwen2", fields=("positions",)),
    "qwen2, tied, recompute": Case("Qwen2", TIED, MASKED, recompute=True),
    "qwen2, dpo, not attached": Case("Qwen2", TIED, dpo=True, attach=False),
    "qwen2, experts": Case("Qwen2Moe", families.QWEN2_EXPERTS, MASKED),
}
if FORMERS:
    # The plain LoRA model's evaluation names this class of PaddleFleet, which needs CUDA.
    vars(import_module("paddleformers.trainer.trainer")).setdefault("GPTModel", type("GPTModel", (), {}))
    CASES |= {
        "llama, sdpa": Case("Llama", {"_attn_implementation": "sdpa"}, ("positions",)),
        "llama, sdpa and padding": Case("Llama", {"_attn_implementation": "sdpa"}, ("padding",)),
        "ernie": Case("Ernie4_5", TIED | {"head_dim": 8}, MASKED),
    }
else:
    CASES |= {
        "gemma": Case("Gemma", {"head_dim": 8}, ("padding",)),
        "gpt": Case("GPT", GPT, MASKED, recompute=True),
        "gpt, positions alone": Case("GPT", GPT, ("positions",)),
    }


def model_of(case, is_pipeline):
    config = getattr(models, f"{case.family}Config")(**SIZES | case.config)
    if case.recompute and FORMERS:
        config.update(RECOMPUTE)
    if case.dpo:
        config.dpo_config, config.use_sparse_head_and_loss_fn = dpo_config(case), False
    with ucx.pipeline.use_dualpipev(**case.cut) if is_pipeline else nullcontext():
        model = families.causal_lm(case.family, "Pipe" * is_pipeline)(config)
    if not FORMERS:
        model.config.dpo_config = None  # as in its scripts: it could not be saved
    return pipelines.with_known_weights(model)


def with_lora(model, pattern):
    peft = import_module(f"{LIBRARY}.peft")
    wrapped = peft.LoRAModel(model, peft.LoRAConfig(target_modules=[pattern], r=2, dtype="float32"))
    wrapped.mark_only_lora_as_trainable()
    pipelines.with_known_weights(wrapped.model)
    return wrapped


@dataclass
class DPOConfig:
    """PaddleNLP has its own only among its example scripts."""

    lora: bool
    beta: float = 0.1
    label_smoothing: float = 0.0
    loss_type: str = "sigmoid"
    pref_loss_ratio: float = 1.0
    sft_loss_ratio: float = 0.0
    ref_model_update_steps: int = -1
    reference_free: bool = False


def dpo_config(case):
    if FORMERS:
        return import_module("paddleformers.cli.train.dpo.dpo_argument").DPOConfig(lora=bool(case.lora))
    return DPOConfig(lora=bool(case.lora))


def trainer_of(case, output, is_pipeline, **more):
    pipelines.as_in_a_new_process() if is_pipeline else paddle.utils.unique_name.switch()
    # The pipeline's evaluation loss is a mean over micro-batches.
    options = dict(PIPELINE) if is_pipeline else {"per_device_eval_batch_size": 2}
    options |= {"weight_decay": 0.5 if case.attach else 0} | (
        {} if FORMERS else {"recompute": case.recompute}
    )
    if case.dpo:  # at O2 the trainer casts the reference model to 16 bits, even with AMP off
        options["fp16_opt_level"] = "O1"
    args = pipelines.arguments(output, **options | more)
    model = model_of(case, is_pipeline)
    model = with_lora(model, case.lora) if case.lora else model
    if not case.dpo:
        return pipelines.trainer(
            model, args, Fields(16, case.fields), pipelines.InOrder, Fields(8, case.fields)
        )
    module = "paddleformers.cli.train.dpo.dpo_trainer" if FORMERS else "paddlenlp.trl"
    kind = type("InOrder", (import_module(module).DPOTrainer, pipelines.InOrder), {})
    if not is_pipeline:  # it would call fleet, which one process does not start
        kind._wrap_ref_model = lambda _, model: model
    reference = None if case.lora else model_of(case, is_pipeline)
    build = partial(kind, ref_model=reference, dpo_config=dpo_config(case))
    return pipelines.trainer(model, args, Preferences(16), build, collate=collate_preferences)


def train(name, output):
    case = CASES[name]
    trainer = trainer_of(case, output, True)
    if case.attach:
        ucx.attach(trainer, dualpipev=case.attach).evaluate()
    trainer.train()
    assert isinstance(trainer.model_wrapped, pipelines.DualPipeV)
    trainer.save_model(str(output / "final"))
    return trainer.logged


if __name__ == "__main__":
    pipelines.start_fleet(**PIPELINE)
    families.as_before_paddle_3_3(pytest.MonkeyPatch())
    pipelines.run_cases({name: partial(train, name) for name in CASES})
