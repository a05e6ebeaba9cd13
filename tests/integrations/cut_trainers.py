"""A library's trainer, on a model with fused weights, in each way of cutting it among ranks."""

import tempfile
from dataclasses import dataclass
from importlib import import_module

import numpy as np
import paddle
from paddle import nn
from paddle.distributed import fleet, get_rank, get_world_size
from paddle.distributed.fleet.utils import tensor_fusion_helper

import paddle_ucx as ucx
from paddle_ucx.backend import groups
from tests import gloo_support, launching
from tests.integrations import runs
from tests.integrations.runs import FORMERS, SHAPE, library, models

DEGREE = "tensor_model_parallel_size" if FORMERS else "tensor_parallel_degree"
SHARDING = "sharding_parallel_size" if FORMERS else "sharding_parallel_degree"
STAGES = "pipeline_model_parallel_size" if FORMERS else "pipeline_parallel_degree"
AMP = {"device": "mlu", "fp16": True, "fp16_opt_level": "O2", "amp_master_grad": True, "scale_loss": 1.0}
AMP |= {"amp_custom_black_list": ["repeat_interleave", "tile"]}  # the emulator lacks them in float16
OVERLAPPED = (
    {"split_param": True, "stage1_allgather_overlap": True}
    if FORMERS
    else {"sharding_parallel_config": "split_param enable_stage1_allgather_overlap"}
)
LAYOUTS = {
    "alone": {},
    "tensor": {DEGREE: 2},
    "split_param": {"sharding": "stage1", SHARDING: 2},
    "stage2": {"sharding": "stage2", SHARDING: 2, "device": "mlu"},
    "stage3": {"sharding": "stage3", SHARDING: 2, "device": "mlu"},
    "experts": {"use_expert_parallel": True},
    "pipeline": {STAGES: 2, "gradient_accumulation_steps": 2},
    # PaddleFormers' defaults on accelerators, with the all-gather left to the next forward pass.
    "amp": AMP | {"sharding": "stage1", SHARDING: 2} | OVERLAPPED,
    "amp alone": AMP,
    "stage3 amp": AMP | {"sharding": "stage3", SHARDING: 2},
}
# With the usual epsilon, Adam turns a gradient that is only rounding error into a whole step.
TRAINING = {"max_steps": 4, "adam_epsilon": 1e-3, "max_grad_norm": 0}
EXPERTS = 4


def start(layout):
    if layout in ("tensor", "split_param", "pipeline"):
        gloo_support.enable_hybrid_parallel()
        groups.give_gloo_groups_own_stores()
    if layout == "amp":  # Paddle offers split_param on GPUs, for which the emulator stands here
        tensor_fusion_helper.get_current_device_type = lambda: "gpu"
    with tempfile.TemporaryDirectory() as folder:
        CutJob(layout, family="Llama", num_hidden_layers=2).trainer(folder)
    runs.FRESH_STATE.append(ucx.rng.capture())


def job(layout):
    return launching.Job(2, start, {"layout": layout}, mlu="device" in LAYOUTS[layout], name=f"cut-{layout}")


class Experts(nn.Layer):
    """As in ERNIE, each rank counts its experts from 0. They learn apart from the data, so none is sent."""

    def __init__(self):
        super().__init__()
        count = EXPERTS // get_world_size()
        self.group = paddle.distributed.collective._get_global_group() if get_world_size() > 1 else None
        self.num_local_experts, self.first = count, get_rank() * count
        self.experts = nn.LayerList(nn.Linear(2, 3, bias_attr=False) for _ in range(count))
        for number, expert in enumerate(self.experts, self.first):
            expert.weight.set_value(np.full((2, 3), number + 1, "float32"))
            expert.weight.no_sync = True

    def forward(self):
        return sum(expert.weight.square().mean() for expert in self.experts)


class OwnLayer(nn.Layer):
    """A layer that is cut in a way of its own: of two pairs, each rank has one number each."""

    def __init__(self):
        super().__init__()
        values = np.arange(1, 5, dtype="float32").reshape(2, 2)
        values = values[:, get_rank()] if get_world_size() > 1 else values.ravel()
        self.weight = self.create_parameter(values.shape, default_initializer=nn.initializer.Assign(values))
        self.weight.is_distributed = get_world_size() > 1

    def forward(self):
        return self.weight.square().sum()


def build(args, seed, layout, with_experts=False, with_own_layer=False, lora_base=None, family=None, **shape):
    name = family or ("Ernie4_5" if FORMERS else "Llama")
    config = getattr(models, f"{name}Config")(
        **SHAPE | {"num_attention_heads": 4, "initializer_range": 0.2} | shape
    )
    config.fuse_attention_qkv = config.fuse_attention_ffn = True
    config.tensor_parallel_output, config.use_cache = False, False
    if layout == "tensor":
        setattr(config, DEGREE, 2)
        config.tensor_parallel_rank = args.tensor_parallel_rank
    library.set_seed(seed)
    model = getattr(models, f"{name}ForCausalLM{'Pipe' * (layout == 'pipeline')}")(config)
    if with_experts:
        model.moe = Experts()
    if with_own_layer:
        model.scale = OwnLayer()
    return with_lora(model, lora_base, layout) if lora_base else model


def with_lora(model, base, layout):
    ucx.resume(base, model)
    peft, options = import_module(f"{runs.LIBRARY}.peft"), {DEGREE: 2 if layout == "tensor" else -1}
    targets = [".*gate.*proj", ".*down_proj"]
    model = peft.LoRAModel(model, peft.LoRAConfig(target_modules=targets, r=2, dtype="float32", **options))
    model.mark_only_lora_as_trainable()
    return model


class Cut(runs.Recording):
    """A trainer that deals the samples in one order at any layout."""

    def _get_train_sampler(self):
        return paddle.io.DistributedBatchSampler(
            self.train_dataset,
            self.args.per_device_train_batch_size,
            self.args.dataset_world_size,
            self.args.dataset_rank,
        )

    def compute_loss(self, model, inputs, return_outputs=False):
        if return_outputs:
            return super().compute_loss(model, inputs, return_outputs)
        loss = super().compute_loss(model, inputs)
        extras = (layer for layer in self.model.children() if isinstance(layer, Experts | OwnLayer))
        return sum((layer() for layer in extras), loss)


@dataclass
class CutJob(runs.Job):
    """Its global batch is the same at each layout."""

    layout: str = "alone"

    def __init__(self, layout, arguments=(), **model):
        super().__init__(TRAINING | LAYOUTS[layout] | dict(arguments), model=model, kind=Cut)
        self.layout = layout

    def trainer(self, output, seed=7, **arguments):
        size = {"per_device_train_batch_size": 4 if self.layout in ("alone", "amp alone", "tensor") else 2}
        args = library.TrainingArguments(str(output), **runs.ARGUMENTS | size | self.arguments | arguments)
        if self.layout == "split_param":  # the arguments take it only with AMP, which the CPU lacks
            fleet.fleet._user_defined_strategy.hybrid_configs["sharding_configs"].split_param = True
            args.split_param, args.sharding_parallel_config = True, "split_param"
        return self.kind(
            model=build(args, seed, self.layout, **self.model),
            args=args,
            train_dataset=(runs.Causal if FORMERS and self.model.get("family") == "Llama" else runs.Samples)(
                16
            ),
            eval_dataset=runs.Samples(4),
            data_collator=runs.collate,
        )


def outputs(trainer):
    """They show the weights without our geometry."""
    model = (
        trainer.model_wrapped if "stage3" in [kind.value for kind in trainer.args.sharding] else trainer.model
    )
    model.eval()
    with paddle.no_grad():
        output = model(paddle.to_tensor([[3, 60, 17, 40]]))
    return (output[0] if isinstance(output, tuple) else getattr(output, "logits", output)).numpy()
