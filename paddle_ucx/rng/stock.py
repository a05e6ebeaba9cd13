"""The pickled RNG files of PaddleNLP and PaddleFormers, read without running anything that they name."""

import re
import struct
from pathlib import Path
from typing import Any, NamedTuple

from paddle_ucx import pickles
from paddle_ucx.backend import generators, places
from paddle_ucx.backend.generators import GeneratorState
from paddle_ucx.errors import JobChangedError, RngError
from paddle_ucx.pickles import Inert
from paddle_ucx.rng.fileformat import DAMAGED, FORMAT
from paddle_ucx.rng.providers import DEVICE_PREFIX, NUMPY, PYTHON, TRACKER, plain
from paddle_ucx.rng.state import RESEED, RngState

# PaddleNLP puts all ranks in one file.
MAX_BYTES = 1_000_000_000
NAME_PATTERN = re.compile(r"rng_state(?:_(\d+))?\.pth")

_TRACKER_KEY = "hybrid_parallel_rng_state_tracker"
_MT_WORDS = 624


class _InertGeneratorState(Inert):
    def __setstate__(self, fields: Any) -> None:
        self.fields = (*fields[:3], *(bytes(iter(engine)) for engine in fields[3:]))
        # As a list of integers an engine takes eight times the memory, and the unpickler keeps it.
        for engine in fields[3:]:
            engine.clear()


_ADMITTED = pickles.NUMPY_NAMES | {("paddle.base.libpaddle", "GeneratorState"): _InertGeneratorState}


class _UnknownCardError(Exception):
    """The file does not tell which of its cards was the rank's."""


class StockFile(NamedTuple):
    path: Path
    world_size: int
    by_rank: dict[int, Any]

    def state_of(self, rank: int, saved_card: int | None = None) -> RngState:
        try:
            return _translate(self.by_rank[rank], rank, self.world_size, saved_card)
        except _UnknownCardError as error:
            remedy = "Tell ucx.rng.load which with saved_card=N, or pass reseed=SEED for new random numbers"
            raise RngError(self.path, str(error), remedy) from None
        except ValueError as error:
            raise RngError(self.path, f"it cannot be restored exactly: {error}", RESEED) from None
        except (AttributeError, LookupError, TypeError, OverflowError, RecursionError, struct.error):
            raise FORMAT.malformed(self.path) from None


def require_same_group(file: StockFile, rank: int, group: list[int]) -> None:
    """The trainers give each tensor-parallel group a global seed of its own, which tells who was in it."""
    seeds = {one: _global_seed(saved) for one, saved in file.by_rank.items()}
    for other in group:
        path = file.path.with_name(f"rng_state_{other}.pth")
        if other not in seeds and path.exists():
            seeds[other] = _global_seed(read(path).by_rank.get(other))
    then = sorted(one for one, seed in seeds.items() if seed == seeds[rank])
    if len(group) > 1 and seeds[rank] is not None and then != sorted(seeds.keys() & group):
        raise JobChangedError(
            file.path, f"the topology changed: ranks {group} were no tensor-parallel group", RESEED
        )


def _global_seed(saved: Any) -> Any:
    try:
        return saved[_TRACKER_KEY]["global_seed"][0].fields[1]
    except (AttributeError, LookupError, TypeError):
        return None


def file_names(rank: int, world_size: int) -> list[str]:
    """The names under which this rank's state may be."""
    return [f"rng_state_{rank}.pth", "rng_state.pth" if world_size == 1 else f"rng_state_{world_size}.pth"]


def read(path: Path) -> StockFile:
    """The number in the name is a world size if the file holds a list, and a rank if it holds a dict."""
    raw = FORMAT.read_bytes(path, MAX_BYTES)
    try:
        content = pickles.load(raw, _ADMITTED)
    except Exception as error:  # a damaged pickle can raise almost anything
        raise RngError(path, f"it is damaged or no RNG file ({error})", DAMAGED) from None
    number = path.stem.removeprefix("rng_state").lstrip("_")
    if isinstance(content, list) and str(len(content)) == number:
        return StockFile(path, len(content), dict(enumerate(content)))
    if isinstance(content, dict) and not number:
        return StockFile(path, 1, {0: content})
    if isinstance(content, dict) and type(content.get("world_size")) is int:
        return StockFile(path, content["world_size"], {int(number): content})
    raise RngError(path, "it is damaged, or of a layout that does not give the world size", DAMAGED)


def _translate(saved: dict[str, Any], rank: int, world_size: int, saved_card: int | None) -> RngState:
    host = generators.from_fields(saved["cpu"].fields)
    # "cuda" is the list for whichever kind was current.
    cards = _states(saved["cuda"])
    tracked = {name: _states(states) for name, states in saved.get(_TRACKER_KEY, {}).items()}
    kind = _kind(saved["cuda"][0].fields[0], cards, host)
    own_card = _own_card([cards, *tracked.values()], kind, saved_card)
    streams = {
        PYTHON: plain(saved["python"]),
        NUMPY: _numpy_state(*saved["numpy"]),
        DEVICE_PREFIX + places.HOST: {"kind": places.HOST, "own_card": 0, "cards": [host]},
        DEVICE_PREFIX + kind: {"kind": kind, "own_card": own_card, "cards": cards},
    }
    if _TRACKER_KEY in saved:
        names = {
            name: {"kind": kind, "own_card": own_card, "cards": states} for name, states in tracked.items()
        }
        streams[TRACKER] = {"seeds": None, "names": names}
    return RngState(rank, world_size, kind, None, streams)


def _states(pickled: list[Inert]) -> list[GeneratorState]:
    return [generators.from_fields(state.fields) for state in pickled]


def _numpy_state(name: str, key: Inert, position: int, has_gauss: int, gauss: float) -> dict[str, Any]:
    _, _, dtype, _, raw = key.fields
    if not 0 <= position <= _MT_WORDS:
        raise ValueError("NumPy's position lies outside its state")
    words = list(struct.unpack(f"{dtype.fields[1]}{_MT_WORDS}I", raw))
    return {
        "bit_generator": name,
        "state": {"key": words, "pos": position},
        "has_gauss": has_gauss,
        "gauss": gauss,
    }


def _kind(device_field: int, cards: list[GeneratorState], host: GeneratorState) -> str:
    """The file tells only whether the generators knew their card, as those of GPUs and XPUs do."""
    current = places.kind_of(places.current_device())
    if device_field >= 0:
        return current if current in ("gpu", "xpu") else "gpu or xpu"
    is_custom = current not in (places.HOST, "gpu", "xpu")
    if cards != [host]:
        return current if is_custom else "a custom device"
    # One custom card looks like the CPU as long as neither has drawn.
    return current if is_custom and not _has_drawn(host) else places.HOST


def _has_drawn(state: GeneratorState) -> bool:
    return state != generators.seeded_state(state["seed"])


def _own_card(streams: list[list[GeneratorState]], kind: str, saved_card: int | None) -> int:
    """The file doesn't say which card was the rank's, but usually only that one has drawn."""
    if saved_card is not None:
        if saved_card not in range(len(streams[0])):
            raise _UnknownCardError(f"saved_card is {saved_card!r}, and it holds {len(streams[0])} cards")
        return int(saved_card)
    drawn = {card for states in streams for card, state in enumerate(states) if _has_drawn(state)}
    if len(drawn) == 1:
        return drawn.pop()
    if kind not in places.card_counts() or all(state == states[0] for states in streams for state in states):
        return 0
    candidates = sorted(drawn or range(len(streams[0])))
    raise _UnknownCardError(f"it does not tell which of the cards {candidates} was the rank's")
