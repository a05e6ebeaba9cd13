"""Paddle's version, and the oldest on which each feature has run."""

import re

import paddle

from paddle_ucx.errors import PaddleMissingError

PACKAGE, PIPELINE, ENGINE = "paddle-ucx", "DualPipeV", "legacy_migration's runtime"
OLDEST = {PACKAGE: (3, 0), PIPELINE: (3, 2), ENGINE: (3, 2)}


def paddle_version() -> str:
    return str(paddle.__version__)


def supports(feature: str) -> bool:
    """A build from source calls itself 0.0.0, and is taken to be new."""
    version = tuple(map(int, re.findall(r"\d+", paddle_version())[:2]))
    return version == (0, 0) or version >= OLDEST[feature]


def require(feature: str) -> None:
    if not supports(feature):
        oldest = ".".join(map(str, OLDEST[feature]))
        raise PaddleMissingError(
            f"{feature} needs Paddle {oldest} or later, and this is {paddle_version()}. Upgrade your build "
            "of Paddle, such as paddlepaddle or paddlepaddle-gpu.",
            name="paddle",
        )
