"""Each kind of adapter that the installed library has and the CPU can run."""

import tempfile
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

import numpy as np
import paddle
from paddle.quantization import QAT, QuantConfig
from paddle.quantization.quanters import FakeQuanterWithAbsMaxObserver

from tests.integrations.runs import (
    ARGUMENTS,
    FORMATS,
    FORMERS,
    LIBRARY,
    SHAPE,
    Job,
    Recording,
    build_model,
    collate,
    library,
    models,
)

peft = import_module(f"{LIBRARY}.peft")
TARGETS = [".*o_proj.*", ".*down_proj.*"]
TOKENS = np.arange(3, 11)[None]


def lora(base, **settings):
    options = {"target_modules": TARGETS, "r": 2, "lora_dropout": 0.2, "dtype": "float32"}
    return peft.LoRAModel(base, peft.LoRAConfig(**options | settings))


def lora_ga(base, resumed=False, **settings):
    """As the library's script does, which estimates the gradients only in a new run."""
    model = lora(base, loraga=True, **settings)
    for name, layer in model.named_sublayers():
        if hasattr(layer, "lora_A") and not resumed:
            gradient = paddle.to_tensor(np.random.RandomState(0).randn(*layer.weight.shape))
            initialize = import_module(f"{LIBRARY}.peft.lora.loraga_utils").loraga_svd_module
            initialize(name, layer, gradient, 16, model.loraga_init_dict)
            model.reinit_base_model = True
    return model


def quantization_aware(base):
    """Its quantizers keep running statistics in frozen parameters."""
    lora_layers = import_module(f"{LIBRARY}.peft.lora.lora_layers")
    quantized = import_module(f"{LIBRARY}.peft.lora.lora_quant_layers").QuantedLoRALinear
    config = QuantConfig(activation=None, weight=None)
    config.add_qat_layer_mapping(lora_layers.LoRALinear, quantized)
    config.add_type_config(
        lora_layers.LoRALinear, FakeQuanterWithAbsMaxObserver(), FakeQuanterWithAbsMaxObserver()
    )
    return QAT(config).quantize(lora(base, do_qat=True, lora_dropout=0.0), inplace=True)


def vera(base, **settings):
    options = {"target_modules": TARGETS, "r": 2, "vera_alpha": 2, "vera_dropout": 0.2, "dtype": "float32"}
    model = peft.VeRAModel(base, peft.VeRAConfig(**options | settings))
    model.mark_only_vera_as_trainable(notfreezeB=True)
    return model


def lokr(base, **settings):
    # It reads the base model's configuration from a folder, also when it is loaded.
    base.config.save_pretrained(_CONFIG.name)
    options = {"target_modules": TARGETS, "lokr_dim": 1, "dtype": "float32"}
    return peft.LoKrModel(base, peft.LoKrConfig(base_model_name_or_path=_CONFIG.name, **options | settings))


def prefix(base, **settings):
    options = {"num_prefix_tokens": 2, "num_attention_heads": 2, "num_hidden_layers": 1, "hidden_size": 16}
    config = peft.PrefixConfig(dtype="float32", prefix_dropout=0.2, **options | settings)
    return peft.PrefixModelForCausalLM(base, config, peft.prefix.llama_postprocess_past_key_value)


def reft(base, **settings):
    options = {"embed_dim": 16, "low_rank_dimension": 2, "dtype": "float32", "act_fn": None} | settings
    position = {"layer": 0, "component": "block_output", "low_rank_dimension": 2}
    intervention = peft.reft.LoreftIntervention(**options)
    return peft.ReFTModel(
        peft.reft.ReFTConfig([position | {"intervention": intervention}], options, "f2"), base
    )


_CONFIG = tempfile.TemporaryDirectory()
KINDS = {
    "lora": (lora, {}),
    "rslora+": (lora, {"rslora": True, "lora_plus_scale": 4.0, "trainable_modules": [".*norm.*"]}),
    "lora-ga": (lora_ga, {}),
    "qat": (quantization_aware, {}),
}
if FORMERS:  # to evaluate an adapter it asks for this class of paddlefleet, which needs a GPU
    import_module(f"{LIBRARY}.trainer.trainer").GPTModel = type("GPTModel", (), {})
else:
    paddle.Tensor.cuda = lambda tensor: tensor  # LoRA-GA's loader wants a GPU
    KINDS |= {
        "pissa": (lora, {"pissa": True}),
        "mora": (lora, {"use_mora": True}),
        "mixer": (lora, {"lora_use_mixer": True}),
        "quick": (lora, {"use_quick_lora": True, "lora_dropout": 0.0}),
        "vera": (vera, {}),
        "vera-pissa": (vera, {"pissa_init": True}),
        "lokr": (lokr, {}),
        "prefix": (prefix, {"prefix_projection": True, "prefix_projection_hidden_size": 8}),
        "reft": (reft, {}),
    }
ALL_FORMATS = dict(FORMATS)
if FORMERS:
    ALL_FORMATS["pickles"] = FORMATS["default"] | dict.fromkeys(
        ["save_checkpoint_format", "load_checkpoint_format"], "sharding_io"
    )
# The library's unified format takes only LoRA and prefixes.
CASES = [
    (kind, name)
    for kind, (build, _) in KINDS.items()
    for name in ALL_FORMATS
    if name != "unified" or build not in (vera, lokr, reft)
]


def build_base(kind="lora", seed=7):
    if kind != "reft":
        return build_model(seed=seed)
    library.set_seed(seed)  # it finds its layers only in a Llama
    return models.LlamaForCausalLM(models.LlamaConfig(**SHAPE, use_cache=False))


def build_adapter(kind, seed=7, base_seed=7, change_base=None, **settings):
    """Another `seed` than 7 draws another adapter on the same base, as a resumed job may."""
    build, defaults = KINDS[kind]
    base = build_base(kind, base_seed)
    if change_base:
        change_base(base)
    paddle.seed(seed)
    return build(base, **defaults | settings | ({"resumed": seed != 7} if build is lora_ga else {}))


def inputs_for(model, batch):
    """ReFT and prefix tuning need more than the tokens."""
    if isinstance(model, getattr(peft, "ReFTModel", ())):
        return batch | {"intervention_locations": np.tile([[[0, 1]]], (len(batch["input_ids"]), 1, 1))}
    if isinstance(model, getattr(peft, "PrefixModelForCausalLM", ())):
        return batch | {"attention_mask": np.ones_like(batch["input_ids"])}
    return batch


def logits(model):
    model.eval()
    batch = inputs_for(model, {"input_ids": TOKENS})
    return model(**{key: paddle.to_tensor(values) for key, values in batch.items()})[0].numpy()


def load_with_library(kind, like, folder, **options):
    """By the library's own loader, onto a fresh base."""
    base, folder = build_base(kind), str(Path(folder))
    paddle.seed(9)
    if kind == "reft":
        return peft.ReFTModel.from_pretrained(folder, base)
    more = [peft.prefix.llama_postprocess_past_key_value] if kind == "prefix" else []
    return type(like).from_pretrained(base, folder, *more, **options)


@dataclass
class AdapterJob(Job):
    """`model` holds the arguments of `build_adapter`."""

    def trainer(self, output, seed=7, **arguments):
        options = ARGUMENTS | {"max_steps": 4, "save_steps": 2} | self.arguments | arguments
        args = library.TrainingArguments(output_dir=str(output), **options)
        model = build_adapter(**{"seed": seed} | self.model)
        return Recording(
            model=model,
            args=args,
            train_dataset=self.data(),
            eval_dataset=self.data(),
            data_collator=lambda samples: inputs_for(model, collate(samples)),
        )


def job_of(kind, name="unified", **model):
    return AdapterJob(ALL_FORMATS[name], model={"kind": kind} | model)
