"""A schedule in a checkpoint, and where it stands after a resume, also one that the user has changed."""

import pickle
import warnings
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from math import isclose
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

from paddle_ucx.backend import schedulers, tensors
from paddle_ucx.backend.protocols import LRScheduler
from paddle_ucx.backend.rates import CONSTANT
from paddle_ucx.backend.schedulers import CLASS, DIGESTS, FUNCTION, OPTIONS, Fields, is_progress, without_mark
from paddle_ucx.checkpoint import filenames
from paddle_ucx.errors import CheckpointError, some_of
from paddle_ucx.state.exactness import Exactness

SCHEDULER_FILE, SCALER_FILE = filenames.SCHEDULER, "scaler.pdparams"


class SavedSchedule(TypedDict, total=False):
    """A scheduler or a constant rate. The libraries, and version 1, have only the last four."""

    built: Fields  # see `Moments`. This and the next are absent if nothing saw the optimizer start.
    started: Fields
    now: Fields
    steps: int | None  # the optimizer's
    state: dict[str, Any]  # its state dict
    rate: float
    kind: str | None  # its class
    undeclared: list[dict[str, float]]  # what its state dict leaves out


class Moments(NamedTuple):
    """A value, or a table of them: when the optimizer was built, at its first step or resume, and now."""

    built: Any
    started: Any
    now: Any

    def at(self, key: str, default: object = None) -> "Moments":
        return Moments(*(table.get(key, default) for table in self))

    def asks_for_other_than(self, saved: "Moments") -> bool:
        """Whether the script has changed the value, and not the run."""
        if _same(self.started, saved.now):
            return False
        if not _same(self.built, saved.built):
            return True
        if _same(self.started, saved.built) and not _same(self.started, saved.started):
            # The line that set it may be yet to come. If it has run, the number is another object.
            was_set = isinstance(self.started, float) and self.started is not self.built
            return was_set and _same(saved.now, saved.started)
        return not _same(self.started, saved.started)

    def rate_after(self, saved: "Moments") -> Any:
        """The rate that the script asks for. Where lowering it would undo the run's cuts, those stay."""
        is_between = (
            all(isinstance(rate, float) for rate in saved) and saved.now < self.started < saved.started
        )
        return self.started * saved.now / saved.started if is_between else self.started


class SchedulePlan(NamedTuple):
    """What a resume sets: first the state dict, and then the fields."""

    state: dict[str, Any] | None
    fields: Fields
    note: str = ""  # for the log
    new: tuple[str, ...] = ()  # the paths of changed tables and options, which the state dict may have too

    def apply(self, scheduler: LRScheduler) -> None:
        new = schedulers.attributes_at(scheduler, self.new)
        if self.state is not None:
            set_state(scheduler, {"state": self.state})
        schedulers.set_fields(scheduler, self.fields | new)


def state_of(scheduler: LRScheduler) -> SavedSchedule:
    return {"state": scheduler.state_dict(), "undeclared": schedulers.undeclared_state(scheduler)}


def as_upstream_file(scheduler: LRScheduler) -> bytes:
    """For the libraries' loaders, which unpickle it."""

    def on_host(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: on_host(member) for key, member in value.items()}
        if isinstance(value, list | tuple | deque):
            return [on_host(member) for member in value]
        return value.numpy() if tensors.is_tensor(value) else value

    return pickle.dumps(on_host(scheduler.state_dict()), protocol=4)


def set_state(scheduler: LRScheduler, saved: SavedSchedule) -> None:
    with warnings.catch_warnings():
        if len(schedulers.nested(scheduler)) > 1:
            # A warm-up takes its inner scheduler's state for unused values.
            warnings.filterwarnings("ignore", "There are some unused values")
        scheduler.set_state_dict(saved["state"])
    schedulers.set_undeclared_state(scheduler, saved.get("undeclared", []))


class SchedulePlanner:
    """Plans on copies, so that nothing changes. `scheduler` is None for a constant rate."""

    def __init__(
        self,
        scheduler: LRScheduler | None,
        live: Moments,
        saved: SavedSchedule,
        folder: Path,
        exactness: Exactness,
    ) -> None:
        self._scheduler, self._live, self._saved = scheduler, live, saved
        self._folder, self._exactness = folder, exactness
        # The earliest fields that are this scheduler's. The script may have put it in another's place.
        self._initial: Fields = next(fields for fields in live if _make(fields) == _make(live.now))

    def plan(self) -> SchedulePlan:
        saved, live = self._saved, self._live
        if "now" not in saved:
            return self._from_state_alone()
        now, state = saved["now"], saved.get("state")
        if "started" not in saved and now[CLASS] == CONSTANT:
            self._saved = {"rate": now["last_lr"]}
            return self._from_state_alone()
        started = saved.get("started") or now
        old = Moments(saved.get("built") or started, started, now)
        # Where its start was not seen, what a state dict holds is taken for progress.
        declared = list(() if saved.get("built") else state or ())
        if saved.get("steps") is None:  # one that no optimizer holds may have counted before it was seen
            declared += (path for path in state or () if not _same(started.get(path), now.get(path)))
        changed = [
            path
            for path in live.started
            if not is_progress(path)
            and without_mark(path) not in declared
            and (path in now or not path.endswith(OPTIONS))  # which an earlier version did not note
            and live.at(path).asks_for_other_than(old.at(path))
        ]
        if _make(live.now) != _make(now) and _make(live.started) in (_make(old.built), _make(started)):
            cause = (
                f"the run had replaced its schedule, and was saved with {now[CLASS]}, which this job lacks"
            )
            self._exactness.differs("other_lr_scheduler", self._folder, cause)
        elif not changed and _classes(live.now) == _classes(now):
            return SchedulePlan(state, now)
        if _classes(live.now) != _classes(now):
            return self._of_other_kind(now[CLASS], now.get("last_epoch", saved.get("steps")), now["last_lr"])
        asked = {
            path: live.at(path).rate_after(old.at(path)) if path.endswith("base_lr") else live.started[path]
            for path in changed
        }
        return self._with_other_settings(old, asked)

    def _with_other_settings(self, old: Moments, asked: Fields) -> SchedulePlan:
        scheduler, saved = self._scheduler, old.now
        fields = saved | asked
        if scheduler is None:
            fields["last_lr"] = fields["base_lr"]
        elif schedulers.follows_metric(scheduler):
            # The reductions so far stay, as factors.
            if "base_lr" in asked and saved["base_lr"]:
                fields["last_lr"] = asked["base_lr"] * (saved["last_lr"] / saved["base_lr"])
            fields["last_lr"] = max(fields["last_lr"], asked.get("min_lr", 0))
            fields |= {"best": None, "num_bad_epochs": 0} if "mode" in asked else {}
        else:
            fields = self._stepped_to(saved["last_epoch"], self._without_counters(old) | asked)
            fields["last_lr"] *= self._cut_so_far(old)
        is_other_rate = not _same(fields["last_lr"], saved["last_lr"])
        names = [without_mark(path) for path in asked if is_other_rate or _same(fields[path], asked[path])]
        note = _note(f"has other values of {some_of(names)}", saved["last_lr"], fields) if names else ""
        new = tuple(without_mark(path) for path in asked if path.endswith(DIGESTS))
        return SchedulePlan(self._saved.get("state"), fields, note, new)

    def _cut_so_far(self, old: Moments) -> float:
        """The factor by which the run has changed `last_lr`, from which some schedules derive the next."""
        assert self._scheduler is not None
        settings = [path for path in old.now if not is_progress(path)]
        is_known = schedulers.is_paddles(self._scheduler) and not any(p.endswith(DIGESTS) for p in settings)
        if is_known and all(_same(old.now[path], old.built.get(path)) for path in settings):
            with suppress(CheckpointError):
                expected = self._step(old.now["last_epoch"], old.built, has_rate=True)["last_lr"]
                if expected and not isclose(expected, old.now["last_lr"], rel_tol=1e-6, abs_tol=1e-12):
                    return float(old.now["last_lr"] / expected)
        return 1

    def _without_counters(self, old: Moments) -> Fields:
        """The saved fields, less those that the old schedule's own steps gave, such as a cycle's number."""
        assert self._scheduler is not None
        moved = [path for path in old.now if not _same(old.now[path], old.built.get(path))]
        if not all(map(is_progress, moved)):
            with suppress(CheckpointError):
                stepped = self._step(old.now["last_epoch"], old.built, has_rate=True)
                own = {path for path in moved if _same(stepped.get(path), old.now[path])}
                return {path: value for path, value in old.now.items() if path not in own}
        return dict(old.now)

    def _of_other_kind(self, kind: str | None, position: float | None, rate: float) -> SchedulePlan:
        live, scheduler = self._live, self._scheduler
        if scheduler is None:
            asked = (live.started if live.started[CLASS] == CONSTANT else live.now)["base_lr"]
            fields = {"base_lr": asked, "last_lr": asked}
        elif position is None:
            cause = f"it was saved with {kind}, and does not say at which step {live.now[CLASS]} would be"
            self._exactness.differs("other_lr_scheduler", self._folder, cause)
            return SchedulePlan(None, {})
        elif schedulers.follows_metric(scheduler):
            fields = self._initial | {"last_epoch": position}
        else:
            fields = self._stepped_to(
                position, live.started if _make(live.started) == _make(live.now) else {}
            )
        return SchedulePlan(
            None, fields, _note(f"is {live.now[CLASS]}, not {kind or 'the saved kind'}", rate, fields)
        )

    def _from_state_alone(self) -> SchedulePlan:
        """Without the saved settings, a change shows only in that this schedule has another rate there."""
        saved, scheduler, present = self._saved, self._scheduler, self._live.now
        state, kind = saved.get("state", {}), CONSTANT if "rate" in saved else saved.get("kind")
        position, rate = (
            state.get("last_epoch", saved.get("steps")),
            saved.get("rate", state.get("last_lr", 0.0)),
        )
        if scheduler is None and kind == CONSTANT:
            note = f"The learning rate goes back from {present['last_lr']:g} to the saved {rate:g}."
            return SchedulePlan(None, {"last_lr": rate}, "" if rate == present["last_lr"] else note)
        if scheduler is None or kind not in (None, present[CLASS]) or not _takes(scheduler, saved):
            return self._of_other_kind(kind, position, rate)
        trial = schedulers.copy_of(scheduler)
        is_known = schedulers.is_paddles(scheduler) and not schedulers.follows_metric(scheduler)
        if is_known and position is not None and position >= self._initial["last_epoch"]:
            with suppress(CheckpointError):
                fields = self._stepped_to(position, self._live.started)
                if not isclose(fields["last_lr"], rate, rel_tol=1e-6, abs_tol=1e-15):
                    return SchedulePlan(
                        None, fields, _note("has another rate at the saved step", rate, fields)
                    )
                schedulers.set_fields(trial, fields)
        set_state(trial, saved)
        progress = {
            path: value for path, value in schedulers.fields_of(trial, {}).items() if is_progress(path)
        }
        return SchedulePlan(state, progress)

    def _stepped_to(self, position: float, settings: Fields) -> Fields:
        """The fields that it would have there with these settings. Those that a step changes are ignored."""
        initial, stepped = self._initial, self._step(position, {})
        others = {
            path: value
            for path, value in settings.items()
            if not is_progress(path) and path in initial and _same(stepped.get(path), initial[path])
            if not _same(value, initial[path])
        }
        return self._step(position, others) if others else stepped

    def _step(self, position: float, settings: Fields, has_rate: bool = False) -> Fields:
        """`has_rate` says that the settings come with their own first rate."""
        assert self._scheduler is not None
        trial = schedulers.copy_of(self._scheduler)
        try:
            schedulers.set_fields(trial, self._initial | settings)
            schedulers.advance(trial, position, has_new_settings=bool(settings) and not has_rate)
        except Exception as error:
            raise CheckpointError(
                "LR schedule",
                f"the {type(trial).__name__} cannot go to the saved step {position} ({error})",
                "Build it for at least that many steps",
            ) from error
        stepped = schedulers.fields_of(trial, {})
        return stepped | {path: self._initial[path] for path in self._initial if path.endswith(DIGESTS)}


def _takes(scheduler: LRScheduler, saved: SavedSchedule) -> bool:
    try:
        set_state(schedulers.copy_of(scheduler), saved)
    except (KeyError, RuntimeError, TypeError):
        return False
    return True


def _classes(fields: Mapping[str, Any]) -> Fields:
    return {path: value for path, value in fields.items() if path.endswith(CLASS)}


def _make(fields: Mapping[str, Any]) -> Fields:
    """What only a script can set: the classes and the functions."""
    return {path: value for path, value in fields.items() if path.endswith((CLASS, FUNCTION))}


def _same(first: Any, second: Any) -> bool:
    return bool(first == second) or repr(first) == repr(second)  # NaN too


def _note(change: str, saved_rate: float, fields: Fields) -> str:
    rate = fields["last_lr"]
    return f"This job's schedule {change}. The learning rate goes from the saved {saved_rate:g} to {rate:g}."
