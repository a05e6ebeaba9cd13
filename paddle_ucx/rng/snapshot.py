"""Capturing and restoring this process's random state."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from numbers import Integral
from typing import Any

from paddle_ucx.backend import generators, places, random_kernels, ranks
from paddle_ucx.backend.ranks import Topology
from paddle_ucx.distributed.coordinator import Coordinator, current_coordinator
from paddle_ucx.errors import JobChangedError, RngError, RngUnavailableError, some_of
from paddle_ucx.rng import providers, unrestored
from paddle_ucx.rng.providers import DEVICE_PREFIX, REGISTERED_PREFIX, TRACKER, Provider
from paddle_ucx.rng.seeds import Seeds
from paddle_ucx.rng.state import RESEED, RngState

_SUBJECT = "RNG state"

_States = dict[str, Any]  # by the name of the provider


def capture() -> RngState:
    """This rank's random state: Python, NumPy, all devices, fleet's tracker and registered generators."""
    kind = places.kind_of(places.current_device())
    streams, unrepeatable = _get_all(providers.table()), random_kernels.unrepeatable()
    return RngState(ranks.rank(), ranks.world_size(), kind, ranks.topology(), streams, unrepeatable)


def restore(state: RngState, *, reseed: int | None = None) -> bool:
    """Put back all of a captured state, or raise RngError and change nothing.

    With `reseed`, a state that cannot be restored on some rank makes all ranks start new streams from
    that seed, with a warning; every rank must then make this call. Returns whether the state was restored.
    """
    return restore_or_reseed(lambda: state, reseed)


@contextmanager
def fork() -> Iterator[None]:
    """Whatever the block draws or seeds, the streams continue afterwards as if it had not run."""
    table = providers.table()
    before = _get_all(table)
    try:
        with unrestored.kept():
            yield
    finally:
        _put_back(table, before)


def restore_or_reseed(read: Callable[[], RngState], reseed: int | None) -> bool:
    """As `restore`. A state that cannot be read counts as one that does not fit."""
    table = providers.table()
    before = _get_all(table)
    if reseed is None or reseed is False:
        _restore(read(), table, before)
        return True
    require_seed(reseed)
    failure = None
    try:
        _restore(read(), table, before)
    except RngError as error:
        failure = error
    # Until there is a process group, a rank may be the only one that makes this call.
    coordinator = current_coordinator() if ranks.have_group() else Coordinator.local()
    # If only some ranks reseeded, the streams that a tensor-parallel group shares would diverge.
    if coordinator.all(_SUBJECT, failure is None):
        reseed_unrestored(int(reseed))
        return True
    # A restore may have added streams to the tracker, which the rank that failed does not have.
    _put_back(table, before)
    if coordinator.any(_SUBJECT, isinstance(failure, RngUnavailableError)):
        raise failure or RngUnavailableError(_SUBJECT, "another rank cannot read its file", "See its log")
    cause = failure and f"{failure.subject}: {failure.cause}"
    reseed_all(int(reseed), cause or "Another rank could not restore its RNG state")
    return False


def reseed_all(seed: int, cause: str) -> None:
    warnings.warn(
        f"{cause}. Reseeding from {seed}: this run will not draw the numbers that the saved one would have.",
        RuntimeWarning,
        stacklevel=4,
    )
    table = providers.table()
    with _undone_on_error(table, _get_all(table)):
        for name, provider in table.items():
            with _naming_failures(name, "reseeded", "Unregister it, and seed it yourself"):
                provider.seed(_seeds(seed, name))
    unrestored.watch(())


def reseed_unrestored(seed: int) -> None:
    """Seed the tracker's streams for which the last restore had no state."""
    if names := unrestored.names():
        warnings.warn(
            f"The RNG file has no tracker, so its streams {some_of(names)} are reseeded from {seed}. "
            "The resume is exact only if the model does not draw from them.",
            RuntimeWarning,
            stacklevel=4,
        )
        providers.table()[TRACKER].seed(_seeds(seed, TRACKER))
        unrestored.watch(())


def _seeds(seed: int, provider: str) -> Seeds:
    return Seeds(f"{seed}/{provider}", ranks.rank(), min(ranks.tensor_parallel_group()))


def require_seed(reseed: object) -> None:
    if not isinstance(reseed, Integral):
        raise RngError("reseed", f"{reseed!r} is not a seed", "Give an integer, the same on every rank")


def _restore(state: RngState, table: dict[str, Provider], before: _States) -> None:
    if not isinstance(state, RngState):
        raise RngError(
            "state", f"a {type(state).__name__} is not an RNG state", "Pass the result of capture()"
        )
    _check_job(state, before)
    _check_streams(state, before)
    with _undone_on_error(table, before):
        for name, provider in table.items():
            if state.streams.get(name) is not None:
                with _naming_failures(name, "restored", RESEED):
                    provider.set(state.streams[name], False)
    unrestored.watch(() if TRACKER in state.streams else before[TRACKER]["names"])


@contextmanager
def _undone_on_error(table: dict[str, Provider], before: _States) -> Iterator[None]:
    try:
        yield
    except BaseException:
        _put_back(table, before)
        raise


def _check_job(state: RngState, present: _States) -> None:
    kind, topology = places.kind_of(places.current_device()), ranks.topology()
    if state.world_size != ranks.world_size():
        raise world_size_error(_SUBJECT, state.world_size)
    if state.rank != ranks.rank():
        cause = f"it belongs to rank {state.rank}, and this is rank {ranks.rank()}"
        raise RngError(_SUBJECT, cause, RESEED)
    if state.device_kind != kind:
        cause = f"it was saved on another device kind: {state.device_kind}, and the current one is {kind}"
    elif state.topology not in (None, topology):
        cause = (
            f"the topology changed from {describe_topology(state.topology)} to {describe_topology(topology)}"
        )
    elif state.topology is None and _is_tensor_parallel(state.streams) != _is_tensor_parallel(present):
        then = "with" if _is_tensor_parallel(state.streams) else "without"
        cause = f"the topology changed: it was saved {then} tensor parallelism's stream in the tracker"
    else:
        return
    raise JobChangedError(_SUBJECT, cause, RESEED)


def world_size_error(subject: object, saved: int) -> RngError:
    return JobChangedError(subject, f"the world size changed from {saved} to {ranks.world_size()}", RESEED)


def describe_topology(topology: Topology) -> str:
    return " x ".join(f"{name} {size}" for name, size in topology) or "one rank"


def _is_tensor_parallel(streams: _States) -> bool:
    return TRACKER in streams and generators.TENSOR_PARALLEL_STREAM in streams[TRACKER]["names"]


def _check_streams(state: RngState, present: _States) -> None:
    # A device kind that only one of the two hosts has, and that is not current, drew nothing for the job.
    used = {DEVICE_PREFIX + places.HOST, DEVICE_PREFIX + state.device_kind}
    needed = [name for name in present if name in used or not name.startswith(DEVICE_PREFIX)]
    if state.topology is None and TRACKER not in state.streams:
        needed.remove(TRACKER)
    if missing := [name for name in needed if state.streams.get(name) is None]:
        raise RngError(_SUBJECT, f"the state of {some_of(missing)} is missing", RESEED)
    if unregistered := [
        name for name in state.streams if name.startswith(REGISTERED_PREFIX) and name not in present
    ]:
        raise RngError(
            _SUBJECT,
            f"it holds {some_of(unregistered)}, which this process has not registered",
            "Call ucx.rng.register for each of them before restoring",
        )


def _get_all(table: dict[str, Provider]) -> _States:
    streams = {}
    for name, provider in table.items():
        with _naming_failures(name, "captured", "Run `paddle-ucx doctor` to check this build of Paddle"):
            streams[name] = provider.get()
    return streams


def _put_back(table: dict[str, Provider], streams: _States) -> None:
    for name, provider in table.items():
        provider.set(streams[name], True)


@contextmanager
def _naming_failures(name: str, action: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except RngError:
        raise
    except Exception as error:
        raise RngError(_SUBJECT, f"the state of {name!r} cannot be {action} ({error!r})", remedy) from error
