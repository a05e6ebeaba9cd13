"""The pickled RNG files of PaddleNLP and PaddleFormers, read without running anything that they name."""

import struct
from pathlib import Path
from typing import NamedTuple, TypedDict

from paddle_ucx import storage
from paddle_ucx._util import jsontext, rng_pickles
from paddle_ucx._util.jsontext import Json
from paddle_ucx._util.pickles import Inert
from paddle_ucx.backend import generators, places
from paddle_ucx.backend.generators import GeneratorState, PickledState
from paddle_ucx.errors import CheckpointError, JobChangedError, RngError
from paddle_ucx.rng.devices import DeviceStream, StoredTracker
from paddle_ucx.rng.fileformat import DAMAGED, FORMAT
from paddle_ucx.rng.providers import DEVICE_PREFIX, NUMPY, PYTHON, TRACKER
from paddle_ucx.rng.state import RESEED, RngState

NAME_PATTERN = rng_pickles.NAME_PATTERN

_MT_WORDS = 624
# What reading a pickle of another shape raises.
_MALFORMED = AttributeError, LookupError, TypeError, OverflowError, CheckpointError, struct.error


class _RankEntry(TypedDict, total=False):
    """What a trainer pickles for one rank. Nothing has checked it yet."""

    python: tuple[int, tuple[int, ...], float | None]
    numpy: tuple[str, Inert, int, int, float]
    cpu: PickledState
    cuda: list[PickledState]  # of whichever device kind was current
    hybrid_parallel_rng_state_tracker: dict[str, list[PickledState]]


class _UnknownDeviceError(Exception):
    """The error for a file that does not tell which of its devices was the rank's."""


class UpstreamFile(NamedTuple):
    """A trainer's RNG file, with the entry of one rank or of all."""

    path: Path
    world_size: int
    by_rank: dict[int, _RankEntry]

    def state_of(self, rank: int, saved_device_id: int | None = None) -> RngState:
        try:
            return _translate(self.by_rank[rank], rank, self.world_size, saved_device_id)
        except _UnknownDeviceError as error:
            remedy = "Tell ucx.rng.load which with saved_device=N, or pass reseed=SEED for new random numbers"
            raise RngError(self.path, str(error), remedy) from None
        except ValueError as error:
            raise RngError(self.path, f"it cannot be restored exactly: {error}", RESEED) from None
        except _MALFORMED:
            raise FORMAT.malformed(self.path) from None

    def require_same_group(self, rank: int, group: list[int]) -> None:
        """The trainers give each tensor-parallel group its own global seed, which tells who was in it."""
        seeds = {member: _global_seed(entry) for member, entry in self.by_rank.items()}
        for member in group:
            path = self.path.with_name(f"rng_state_{member}.pth")
            if member not in seeds and storage.exists(path):
                seeds[member] = _global_seed(read(path).by_rank.get(member, {}))
        saved_group = {member for member, seed in seeds.items() if seed == seeds[rank]}
        if len(group) > 1 and seeds[rank] is not None and saved_group != seeds.keys() & group:
            cause = f"the topology changed: ranks {group} were not a tensor-parallel group"
            raise JobChangedError(self.path, cause, RESEED)


def file_names(rank: int, world_size: int) -> list[str]:
    """The files that may hold this rank's state: PaddleFormers', then PaddleNLP's."""
    return [f"rng_state_{rank}.pth", "rng_state.pth" if world_size == 1 else f"rng_state_{world_size}.pth"]


def read(path: Path) -> UpstreamFile:
    raw = FORMAT.read_bytes(path, rng_pickles.MAX_BYTES)
    try:
        return UpstreamFile(path, *rng_pickles.parse(path.name, raw, PickledState))
    except ValueError as error:
        raise RngError(path, str(error), DAMAGED) from None


def _global_seed(entry: _RankEntry) -> int | None:
    try:
        return entry["hybrid_parallel_rng_state_tracker"]["global_seed"][0].seed
    except (*_MALFORMED, ValueError):
        return None


def _translate(entry: _RankEntry, rank: int, world_size: int, saved_device_id: int | None) -> RngState:
    host, default = entry["cpu"].state(), [pickled.state() for pickled in entry["cuda"]]
    tracker = entry.get("hybrid_parallel_rng_state_tracker")
    tracked = {name: [pickled.state() for pickled in states] for name, states in (tracker or {}).items()}
    kind = _device_kind(entry["cuda"][0].knows_device, default, host)
    device_id = _local_device_id([default, *tracked.values()], kind, saved_device_id)
    streams = {
        PYTHON: jsontext.to_json(entry["python"], PYTHON),
        NUMPY: _numpy_state(*entry["numpy"]),
        DEVICE_PREFIX + places.HOST: DeviceStream(places.HOST, 0, [host]).stored(),
        DEVICE_PREFIX + kind: DeviceStream(kind, device_id, default).stored(),
    }
    if tracker is not None:
        names = {name: DeviceStream(kind, device_id, states).stored() for name, states in tracked.items()}
        streams[TRACKER] = StoredTracker(seeds=None, names=names)
    return RngState(rank, world_size, kind, None, streams)


def _numpy_state(name: str, key: Inert, position: int, has_gauss: int, gauss: float) -> Json:
    _, _, dtype, _, raw = key.fields
    if not 0 <= position <= _MT_WORDS:
        raise ValueError("NumPy's position lies outside its state")
    state: Json = {"key": list(struct.unpack(f"{dtype.fields[1]}{_MT_WORDS}I", raw)), "pos": position}
    return {"bit_generator": name, "state": state, "has_gauss": has_gauss, "gauss": gauss}


def _device_kind(is_gpu_or_xpu: bool, default: list[GeneratorState], host: GeneratorState) -> str:
    """The file does not name the kind, so it is taken to be the current one wherever that could be true."""
    current = places.kind_of(places.current_device())
    if is_gpu_or_xpu:
        return current if current in ("gpu", "xpu") else "gpu or xpu"
    is_custom = current not in (places.HOST, "gpu", "xpu")
    if default != [host]:
        return current if is_custom else "a custom device"
    # A single custom device looks like the CPU as long as neither has drawn.
    return current if is_custom and not _has_drawn(host) else places.HOST


def _has_drawn(state: GeneratorState) -> bool:
    return state != generators.seeded_state(state["seed"])


def _local_device_id(streams: list[list[GeneratorState]], kind: str, given: int | None) -> int:
    """The file does not say which device was the rank's, but usually only that one has drawn."""
    device_ids = range(len(streams[0]))
    if given is not None:
        if given not in device_ids:
            raise _UnknownDeviceError(f"saved_device is {given!r}, and it holds {len(device_ids)} devices")
        return int(given)
    drawn = {device_id for states in streams for device_id, state in enumerate(states) if _has_drawn(state)}
    if len(drawn) == 1:
        return drawn.pop()
    all_alike = all(state == states[0] for states in streams for state in states)
    if all_alike or kind not in places.device_counts():
        return 0
    raise _UnknownDeviceError(
        f"it does not tell which of the devices {sorted(drawn or device_ids)} was the rank's"
    )
