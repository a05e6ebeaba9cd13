"""A model's config.json, and the same settings in the terms of another library."""

import json
import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import product
from math import prod
from pathlib import Path
from string import Formatter
from typing import Any

from paddle_ucx._util import jsontext
from paddle_ucx.checkpoint import manifest
from paddle_ucx.checkpoint.export.families import FAMILIES, FIXED, KEPT, REQUIRED, Family
from paddle_ucx.checkpoint.metadata import Shape
from paddle_ucx.errors import CheckpointError, some_of

FILE_NAME = "config.json"
CHECK_CONFIG = "Check that the configuration is this model's, or name another with config="

_MAX_BLOCKS = 1_000_000  # layers times experts
# With these, a library would look for the files of several ranks.
_PARALLEL_FIELD = re.compile(r"\w+_parallel_(degree|size|rank)|virtual_pp_degree|sequence_parallel")
_PADDLENLP_ROPE = {"linear": "linear", "dynamic_ntk": "dynamic"}
_log = logging.getLogger("paddle_ucx")


@dataclass(frozen=True)
class Config:
    """The fields of a configuration, and the file that errors name."""

    path: Path
    fields: Mapping[str, Any]

    @classmethod
    def read(cls, path: Path) -> "Config":
        try:
            return cls(path, jsontext.parse_file(manifest.read_small_file(path, None), infinite=True))
        except ValueError as error:
            raise CheckpointError(path, f"the file {error}", CHECK_CONFIG) from None

    @property
    def model_type(self) -> str:
        return str(self.fields.get("model_type"))

    @property
    def family(self) -> Family:
        if self.model_type not in FAMILIES:
            raise CheckpointError(
                self.path,
                f"the layouts of the model_type {self.model_type!r} are not known, only those of "
                f"{some_of(sorted(FAMILIES), len(FAMILIES))}",
                "Export it without config=, library= or another layout, or let its library load and save it",
            )
        return FAMILIES[self.model_type]

    def is_from(self, library: str) -> bool:
        return f"{library}_version" in self.fields

    def count(self, name: str, default: int | None = None, lowest: int = 1) -> int:
        value = self.fields.get(name, default)
        if type(value) is not int or value < lowest:
            raise CheckpointError(self.path, f"its {name} is {value!r}, which is no count", CHECK_CONFIG)
        return value

    def updated(self, **fields: object) -> "Config":
        return replace(self, fields={**self.fields, **fields})

    def text(self, dtype: str | None) -> bytes:
        """For a model in one process. `dtype` is that of its weights."""
        fields = {name: value for name, value in self.fields.items() if not _PARALLEL_FIELD.fullmatch(name)}
        if dtype:
            fields |= dict.fromkeys({"dtype", *fields.keys() & {"torch_dtype"}}, dtype)
        return (json.dumps(fields, indent=2, sort_keys=True) + "\n").encode()


def for_transformers(config: Config, is_paddlenlp: bool) -> Config:
    """Only the fields that transformers knows, with the values by which the source's library computes."""
    family = config.family
    given = {name: value for name, value in config.fields.items() if value is not None}
    for name, value in {**FIXED, **family.fixed}.items():
        if given.get(name, value) not in (value, {}):
            raise _no_counterpart(config, name, given[name], "the other libraries")
    if "num_local_experts" in given:
        given.setdefault("num_experts", given["num_local_experts"])
    # None is a value of its own here: no sliding window, no padding token.
    fields = {name: config.fields.get(name, default) for name, default in family.defaults.items()}
    fields |= {name: config.fields[name] for name in KEPT if name in config.fields}
    given = {**fields, **given}
    given["rope_theta"], fields["rope_scaling"] = _rope(config, given.get("rope_theta"))
    if missing := [name for name in (*REQUIRED, *family.required) if given.get(name) is None]:
        raise CheckpointError(config.path, f"it lacks {some_of(missing)}", CHECK_CONFIG)
    fields |= {name: given[name] for name in (*REQUIRED, *family.required)}
    heads = config.count("num_attention_heads")
    portable = replace(config, fields=fields).updated(
        architectures=[family.architecture],
        model_type=config.model_type,
        head_dim=given.get("head_dim") or config.count("hidden_size") // heads,
        num_key_value_heads=given.get("num_key_value_heads", heads),
        tie_word_embeddings=given.get("tie_word_embeddings"),
        torch_dtype=None,
    )
    if heads % portable.count("num_key_value_heads"):
        raise CheckpointError(config.path, "its key heads do not divide its attention heads", CHECK_CONFIG)
    return _as_paddlenlp_computes(portable, config) if is_paddlenlp else portable


def for_paddlenlp(portable: Config) -> Config:
    """PaddleNLP ignores settings that it lacks, so they are refused here."""
    fields = dict(portable.fields)
    plain = {"attention_bias": False, "mlp_bias": False, "qkv_bias": True, "decoder_sparse_step": 1}
    head_dim = portable.count("hidden_size") // portable.count("num_attention_heads")
    for name, value in {**plain, "mlp_only_layers": [], "head_dim": head_dim}.items():
        if fields.get(name) not in (value, None):
            raise _no_counterpart(portable, name, fields[name], "PaddleNLP")
    if (scaling := fields["rope_scaling"]) and not _is_llama3(portable):
        kinds = {theirs: own for own, theirs in _PADDLENLP_ROPE.items()}
        if portable.model_type != "llama" or scaling["rope_type"] not in kinds:
            raise _no_counterpart(portable, "rope_scaling", scaling, "PaddleNLP")
        fields |= {"rope_scaling_type": kinds[scaling["rope_type"]], "rope_scaling": None}
        fields["rope_scaling_factor"] = scaling.get("factor")
    if _has_sliding_window(portable):
        _log.warning("%s: PaddleNLP ignores its sliding window, so longer inputs differ.", portable.path)
    del fields["torch_dtype"]
    return replace(portable, fields=fields)


def shapes_of(portable: Config) -> dict[str, Shape]:
    """The model's tensors in Hugging Face's layout."""
    family, ranges = portable.family, _ranges(portable)
    patterns = dict(family.tensors)
    for name, tensors in family.switched.items():
        patterns |= tensors if portable.fields[name] else {}
    shapes = {}
    for pattern, sizes in patterns.items():
        shape = tuple(
            prod(int(name) if name.isdigit() else portable.count(name, lowest=0) for name in size.split("*"))
            for size in sizes
        )
        names = [name for _, name, _, _ in Formatter().parse(pattern) if name]
        for numbers in product(*(ranges[name] for name in names)) if prod(shape) else ():
            shapes[pattern.format_map(dict(zip(names, numbers, strict=True)))] = shape
    return shapes


def _ranges(portable: Config) -> dict[str, list[int]]:
    """The numbers that a family's keys take."""
    field, layers = portable.family.experts, portable.count("num_hidden_layers")
    experts, mtp = portable.count(field) if field else 0, portable.count("num_nextn_predict_layers", 0, 0)
    if (layers + mtp) * (experts + 1) > _MAX_BLOCKS:
        raise CheckpointError(portable.path, "it has more layers and experts than any model", CHECK_CONFIG)
    step = portable.count("decoder_sparse_step", 1) * portable.count("moe_layer_interval", 1)
    first, last = portable.count("moe_layer_start_index", 0, 0), portable.count("moe_layer_end_index", -1, -1)
    dense = portable.fields.get("mlp_only_layers")
    sparse = [
        layer
        for layer in range(first, layers if last < 0 else min(last + 1, layers))
        if experts and (layer + 1) % step == 0 and not (isinstance(dense, list) and layer in dense)
    ]
    return {
        "layer": [*range(layers)],
        "sparse": sparse,
        "dense": sorted({*range(layers)} - {*sparse}),
        "expert": [*range(experts)],
        "mtp": [*range(mtp)],
    }


def _rope(config: Config, theta: object) -> tuple[object, dict[str, Any] | None]:
    """The base and the scaling, in the older of their two spellings, which every release reads."""
    thetas, scalings = [config.fields.get("rope_theta")], []
    for name in "rope_parameters", "rope_scaling":
        if given := config.fields.get(name):
            if not isinstance(given, dict) or not given.keys() & {"rope_type", "type", "rope_theta"}:
                raise _no_counterpart(config, name, given, "the other libraries")
            kind = str(given.get("rope_type", given.get("type", "default")))
            scalings.append({key: given[key] for key in given.keys() - {"type", "rope_theta"}})
            scalings[-1]["rope_type"] = kind
            thetas.append(given.get("rope_theta"))
    thetas = [value for value in thetas if value is not None] or [theta]
    if any(value != values[0] for values in (thetas, scalings) for value in values):
        raise CheckpointError(
            config.path,
            "its rope_parameters disagree with its rope_theta or rope_scaling",
            "Delete the ones with which the model was not trained",
        )
    return thetas[0], next((scaling for scaling in scalings if scaling["rope_type"] != "default"), None)


def _as_paddlenlp_computes(portable: Config, config: Config) -> Config:
    ignored = []
    if _has_sliding_window(portable):
        ignored.append("sliding_window")
        portable = portable.updated(sliding_window=None)
        if "use_sliding_window" in portable.fields:
            portable = portable.updated(use_sliding_window=False, layer_types=None)
    if not _is_llama3(portable):
        ignored += ["rope_scaling"] if portable.fields["rope_scaling"] else []
        portable = portable.updated(rope_scaling=None)
        if portable.model_type == "llama" and config.fields.get("rope_scaling_type"):
            portable = _with_paddlenlp_scaling(portable, config)
    if ignored:
        _log.warning("%s: PaddleNLP ignores its %s, and so does the export.", config.path, some_of(ignored))
    return portable


def _with_paddlenlp_scaling(portable: Config, config: Config) -> Config:
    kind, factor = str(config.fields["rope_scaling_type"]), config.fields.get("rope_scaling_factor", 1.0)
    if kind not in ("ntk", *_PADDLENLP_ROPE) or not isinstance(factor, int | float):
        raise _no_counterpart(config, "rope_scaling_type", kind, "the other libraries")
    if kind == "ntk":  # only a larger base
        head_dim = portable.count("head_dim", lowest=3)
        return portable.updated(
            rope_theta=portable.fields["rope_theta"] * factor ** (head_dim / (head_dim - 2))
        )
    return portable.updated(rope_scaling={"rope_type": _PADDLENLP_ROPE[kind], "factor": float(factor)})


def _is_llama3(portable: Config) -> bool:
    scaling = portable.fields["rope_scaling"]
    return portable.model_type == "llama" and bool(scaling) and scaling["rope_type"] == "llama3"


def _has_sliding_window(portable: Config) -> bool:
    return bool(portable.fields.get("sliding_window") and portable.fields.get("use_sliding_window", True))


def _no_counterpart(config: Config, name: str, value: object, where: str) -> CheckpointError:
    return CheckpointError(
        config.path,
        f"its {name} is {value!r}, which has no counterpart in {where}",
        "Export it as Paddle holds it: without config=, library= or another layout",
    )
