"""Whose states a trainer's pickled RNG file holds. Telling that needs no Paddle."""

import re
from typing import Any

from paddle_ucx._util import pickles
from paddle_ucx._util.pickles import Inert

NAME_PATTERN = re.compile(r"rng_state(?:_(\d+))?\.pth")
MAX_BYTES = 1_000_000_000  # PaddleNLP puts all ranks in one file


class InertGenerator(Inert):
    """The stand-in for a `core.GeneratorState` in a pickle."""

    NAME = "paddle.base.libpaddle", "GeneratorState"

    def __setstate__(self, fields: Any) -> None:
        self.fields = (*fields[:3], *(bytes(iter(engine)) for engine in fields[3:]))
        # As a list of integers an engine takes eight times the memory, and the unpickler keeps it.
        for engine in fields[3:]:
            engine.clear()


def parse(
    name: str, raw: bytes, generator: type[InertGenerator] = InertGenerator
) -> tuple[int, dict[int, Any]]:
    """The world size and the entries by rank. The text of a ValueError is the cause.

    The number in the file's name is a world size if it holds a list, and a rank if it holds a dict.
    """
    try:
        content = pickles.load(raw, pickles.NUMPY_NAMES | {generator.NAME: generator})
    except Exception as error:  # a damaged pickle can raise almost anything
        raise ValueError(f"it is damaged or not an RNG file ({error})") from None
    number = name.removesuffix(".pth").removeprefix("rng_state").lstrip("_")
    is_dict = isinstance(content, dict)
    if isinstance(content, list) and str(len(content)) == number:
        return len(content), dict(enumerate(content))
    if is_dict and not number:
        return 1, {0: content}
    if is_dict and type(content.get("world_size")) is int:
        return content["world_size"], {int(number): content}
    raise ValueError("it is damaged, or of a layout that does not give the world size")
