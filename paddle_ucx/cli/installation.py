"""The versions and settings that a bug report needs."""

import os
import platform
import re
from importlib.metadata import distributions

from paddle_ucx import __version__
from paddle_ucx.backend import doctor_workloads
from paddle_ucx.backend.versions import paddle_version

_PACKAGES = re.compile(r"numpy|safetensors|paddlenlp|paddleformers|paddle-custom-.*")
_SETTINGS = re.compile(
    r"(FLAGS|NCCL|HCCL|CNCL|BKCL|XCCL|GLOO)_.*|.*_VISIBLE_DEVICES|CUDA_(DEVICE_MAX_CONNECTIONS|LAUNCH_BLOCKING)"
    r"|PADDLE_(DISTRI|XCCL)_BACKEND"
)
_PER_RANK_PREFIX = "FLAGS_selected_"
_SECRET_NAME = re.compile(r"key|token|secret|passw|pwd|auth|credential|cookie|signature", re.IGNORECASE)
# A URL, which may hold a password or a signature, or a list of options with a secret among them.
_SECRET_VALUE = re.compile(rf"://|@|({_SECRET_NAME.pattern})\w*\s*[=:]", re.IGNORECASE)
_MAX_VALUE = 200


def versions() -> dict[str, str]:
    installed = {
        (package.name or "").lower().replace("_", "-"): package for package in reversed([*distributions()])
    }
    return (
        {"paddle-ucx": __version__, "python": platform.python_version(), "paddle": paddle_version()}
        | {name: installed[name].version for name in sorted(filter(_PACKAGES.fullmatch, installed))}
        | doctor_workloads.build_versions()
    )


def settings() -> dict[str, str]:
    return {
        name: "(hidden)" if _SECRET_NAME.search(name) or _SECRET_VALUE.search(value) else value[:_MAX_VALUE]
        for name, value in sorted(os.environ.items())
        if _SETTINGS.fullmatch(name) and not name.startswith(_PER_RANK_PREFIX)
    }
