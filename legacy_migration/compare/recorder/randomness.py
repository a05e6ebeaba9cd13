"""Making both runs draw the same numbers."""

from __future__ import annotations

import hashlib
import inspect
import os
import random
import sys
from collections import Counter
from functools import partial
from typing import Any

import numpy as np

from . import hooks
from .hooks import Function
from .recording import DROPOUT, Recording, is_the_jobs

_SEED = 0
# Below `paddle`, each function with its rates. The layers, and the 2-D and 3-D forms, call these.
_DROPOUTS = {
    "nn.functional.dropout": ["p"],
    "nn.functional.alpha_dropout": ["p"],
    "nn.functional.scaled_dot_product_attention": ["dropout_p"],
    "nn.functional.flash_attention.flash_attention": ["dropout"],
    "nn.functional.flash_attention.flash_attn_unpadded": ["dropout"],
    "incubate.nn.functional.fused_dropout_add": ["p"],
    "incubate.nn.functional.fused_bias_dropout_residual_layer_norm": ["dropout_rate"],
    "incubate.nn.functional.fused_feedforward": ["dropout1_rate", "dropout2_rate"],
    "incubate.nn.functional.fused_multi_head_attention": ["dropout_rate", "attn_dropout_rate"],
    "distributed.fleet.layers.mpu.random.dropout": ["p"],
}


def seed_numpy_and_python(rank: int) -> None:
    """Also the generators that the job makes without a seed. A seed of its own has its usual effect."""
    requests: Counter[str] = Counter()

    def entropy(bits: int = 128) -> int:
        # By the caller, since the libraries of the two environments may make different numbers of generators.
        frame = sys._getframe(1)
        while frame.f_back and not is_the_jobs(frame.f_code.co_filename):
            frame = frame.f_back
        caller = f"{os.path.basename(frame.f_code.co_filename)} {frame.f_code.co_name}"
        requests[caller] += 1
        digest = hashlib.sha256(ascii((rank, caller, requests[caller])).encode()).digest()
        return int.from_bytes(digest, "big") % (1 << bits)

    def seed(set_seed: Function, /, generator: random.Random, a: Any = None, version: int = 2) -> None:
        caller = sys._getframe(2)
        if caller.f_back and caller.f_code.co_filename == random.__file__:
            caller = caller.f_back
        # tempfile's names must stay unpredictable.
        set_seed(generator, entropy() if a is None and is_the_jobs(caller.f_code.co_filename) else a, version)

    def numpy_entropy(system_entropy: Function, bits: int) -> Any:
        frame: Any = sys._getframe(2)
        while frame and not is_the_jobs(frame.f_code.co_filename):
            if frame.f_code.co_filename.startswith("<frozen importlib"):  # a library that is being imported
                return system_entropy(bits)
            frame = frame.f_back
        return entropy(bits)

    random.seed(_SEED + rank)
    np.random.seed(_SEED + rank)
    hooks.wrap(random.Random, "seed", seed)
    random.seed = random._inst.seed
    hooks.wrap(np.random.bit_generator, "randbits", numpy_entropy)


def seed_paddle() -> None:
    """Again after each initialization, which draws at other times in static mode than in dynamic mode."""
    sys.modules["paddle"].seed(_SEED + 1)


def turn_dropout_off(recording: Recording) -> None:
    """Which mask a dropout gets depends on the executor's order and on the kernel. The rates are recorded."""
    replacements = {}
    for path, rates in _DROPOUTS.items():
        module, _, name = f"paddle.{path}".rpartition(".")
        if function := getattr(sys.modules.get(module), name, None):
            replacements[function] = _with_zero_rates(recording, function, rates)
    hooks.rebind([module for name, module in sys.modules.items() if name.startswith("paddle.")], replacements)
    recurrent = sys.modules["paddle.nn.layer.rnn"].RNNBase
    recurrent.__init__ = _with_zero_rates(recording, recurrent.__init__, ["dropout"])


def _with_zero_rates(recording: Recording, function: Function, rates: list[str]) -> Function:
    return hooks.around(
        function, partial(_call_with_zero_rates, recording, inspect.signature(function), rates)
    )


def _call_with_zero_rates(
    recording: Recording,
    signature: inspect.Signature,
    rates: list[str],
    function: Function,
    /,
    *arguments: Any,
    **named: Any,
) -> Any:
    names = list(signature.parameters)  # not `bind`: Paddle 3 takes aliases that its signatures leave out
    values = {name: parameter.default for name, parameter in signature.parameters.items()}
    values.update(zip(names, arguments), **named)
    given, by_name = list(arguments), dict(named)
    if values.get("training", True):
        for name in rates:
            if isinstance(rate := values[name], (int, float)):
                if not 0 < rate < 1:
                    continue
                recording.fact(DROPOUT, f"{rate:g}")
            if (position := names.index(name)) < len(given):
                given[position] = 0.0
            else:
                by_name[name] = 0.0
    if recording.settings.keep_dropout:
        return function(*arguments, **named)
    return function(*given, **by_name)
