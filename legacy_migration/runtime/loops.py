"""`fit`, `evaluate` and `predict`: loops over an Engine's runs, with 2.6's callbacks and logs."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import paddle
from paddle.distributed.auto_parallel.static.callbacks import config_callbacks

from legacy_migration.runtime import strategy
from legacy_migration.runtime.loaders import EndOfData, Feed, GeneratorLoader, split_feed
from legacy_migration.runtime.specs import listed

Logs = dict[str, Any]


class Loops(ABC):
    history: Any = None
    optimizer: Any
    _strategy: Any
    _loss: Any
    _metrics: list[Any]

    @abstractmethod
    def _loader_for_loop(
        self, mode: str, data: Any, split: Any, size: Any, steps: Any, collate_fn: Any
    ) -> Any: ...

    @abstractmethod
    def run(
        self, data: Any = None, feed: Any = None, fetch_list: Any = None, mode: str | None = None
    ) -> Logs: ...

    @abstractmethod
    def to_mode(self, mode: str) -> None: ...

    def fit(
        self,
        train_data: Any,
        train_sample_split: int | None = None,
        batch_size: int | None = 1,
        epochs: int = 1,
        steps_per_epoch: int | None = None,
        log_freq: int = 10,
        save_dir: str | None = None,
        save_freq: int = 1,
        valid_data: Any = None,
        valid_sample_split: int | None = None,
        valid_freq: int = 1,
        valid_steps: int | None = None,
        collate_fn: Any = None,
        callbacks: Any = None,
        verbose: int = 2,
        nvprof_range: Sequence[int] = (-1, -1),
    ) -> Any:
        loader = self._loader_for_loop(
            "train", train_data, train_sample_split, batch_size, steps_per_epoch, collate_fn
        )
        hooks = self._callbacks(
            callbacks,
            loader,
            epochs=epochs,
            steps=_step_count(loader, steps_per_epoch),
            log_freq=log_freq,
            save_freq=save_freq,
            save_dir=save_dir,
            verbose=verbose,
            acc_step=strategy.merged_runs(self._strategy),
        )
        hooks.on_begin("train")
        logs: Logs = {}
        for epoch in range(epochs):
            logs = {}
            hooks.on_epoch_begin(epoch)
            # With the new executor, 2.6 trained one step more than it was told to.
            for step, feeds in enumerate(self._steps_of(loader, steps_per_epoch and steps_per_epoch + 1)):
                for feed in feeds:
                    with paddle.profiler.utils._nvprof_range(step, *nvprof_range):
                        hooks.on_batch_begin("train", step, logs)
                        found = self.run(feed, mode="train")
                        logs = {"epoch": epoch, "step": step + 1, "lr": self.optimizer.get_lr(), **found}
                        hooks.on_batch_end("train", step, logs)
            self._reset_metrics()
            if valid_data is not None and (epoch + 1) % valid_freq == 0:
                options = (
                    valid_sample_split,
                    batch_size,
                    valid_steps,
                    log_freq,
                    collate_fn,
                    callbacks,
                    verbose,
                )
                logs |= {f"val_{name}": value for name, value in self.evaluate(valid_data, *options).items()}
                self.to_mode("train")
            hooks.on_epoch_end(epoch, logs)
        hooks.on_end("train", logs)
        return self.history

    def evaluate(
        self,
        valid_data: Any,
        valid_sample_split: int | None = None,
        batch_size: int | None = 1,
        steps: int | None = None,
        log_freq: int = 10,
        collate_fn: Any = None,
        callbacks: Any = None,
        verbose: int = 2,
    ) -> Logs:
        loader = self._loader_for_loop("eval", valid_data, valid_sample_split, batch_size, steps, collate_fn)
        hooks = self._callbacks(callbacks, loader, log_freq=log_freq, verbose=verbose)
        hooks.on_begin("eval", {"steps": _step_count(loader, steps), "metrics": self._metric_names()})
        logs: Logs = {}
        for logs in self._infer("eval", loader, steps, hooks):  # noqa: B007
            pass
        hooks.on_end("eval", logs)
        self._reset_metrics()
        return logs

    def predict(
        self,
        test_data: Any,
        test_sample_split: int | None = None,
        batch_size: int | None = 1,
        steps: int | None = None,
        collate_fn: Any = None,
        callbacks: Any = None,
        verbose: int = 2,
    ) -> list[list[Any]]:
        loader = self._loader_for_loop("predict", test_data, test_sample_split, batch_size, steps, collate_fn)
        hooks = self._callbacks(callbacks, loader, verbose=verbose)
        hooks.on_begin("predict", {"steps": _step_count(loader, steps)})
        every = list(self._infer("predict", loader, steps, hooks))
        hooks.on_end("predict", every[-1] if every else {})
        return [list(logs["outputs"].values()) for logs in every]

    def _infer(self, mode: str, loader: Any, steps: int | None, hooks: Any) -> Iterator[Logs]:
        logs: Logs = {}
        for step, feeds in enumerate(self._steps_of(loader, steps)):
            for feed in feeds:
                hooks.on_batch_begin(mode, step, logs)
                logs = {"step": step + 1, **self.run(feed, mode=mode)}
                yield logs
            hooks.on_batch_end(mode, step, logs)

    def _steps_of(self, loader: Any, most: int | None) -> Iterator[list[Feed]]:
        """For each step the feeds of its runs."""
        if not isinstance(loader, GeneratorLoader):
            for (feed,) in islice(loader, most or None):
                yield split_feed(feed, strategy.merged_runs(self._strategy))
            return
        try:
            for _ in loader:
                yield [loader.take()]
        except EndOfData:
            return

    def _callbacks(self, callbacks: Any, loader: Any, **options: Any) -> Any:
        size, metrics = loader.batch_size, self._metric_names()
        return config_callbacks(
            list(listed(callbacks)), engine=self, batch_size=size or 1, metrics=metrics, **options
        )

    def _metric_names(self) -> list[str]:
        return ["loss"] * bool(self._loss) + [name for one in self._metrics for name in listed(one.name())]

    def _reset_metrics(self) -> None:
        for metric in self._metrics:
            metric.reset()


def _step_count(loader: Any, given: int | None) -> int | None:
    return loader._steps if isinstance(loader, GeneratorLoader) else len(loader) if given is None else given
