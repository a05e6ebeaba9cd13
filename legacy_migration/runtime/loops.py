"""`fit`, `evaluate` and `predict`: loops over an Engine's runs, with 2.6's callbacks and logs."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, TypeAlias

import paddle
from paddle.distributed.auto_parallel.static.callbacks import History, config_callbacks
from paddle.hapi.callbacks import Callback, CallbackList
from paddle.io import Dataset

from legacy_migration.runtime import strategy as strategies
from legacy_migration.runtime.base import Logs
from legacy_migration.runtime.data_loading import DataLoading
from legacy_migration.runtime.loaders import (
    CollateFunction,
    EndOfData,
    Feed,
    GeneratorLoader,
    Loader,
    split_feed,
)
from legacy_migration.runtime.specs import as_list

Callbacks: TypeAlias = "Callback | Sequence[Callback] | None"


class Loops(DataLoading):
    """The part of the Engine that loops over a dataset."""

    history: History | None = None  # set by Paddle's callback

    def fit(
        self,
        train_data: Dataset,
        train_sample_split: int | None = None,
        batch_size: int | None = 1,
        epochs: int = 1,
        steps_per_epoch: int | None = None,
        log_freq: int = 10,
        save_dir: str | None = None,
        save_freq: int = 1,
        valid_data: Dataset | None = None,
        valid_sample_split: int | None = None,
        valid_freq: int = 1,
        valid_steps: int | None = None,
        collate_fn: CollateFunction | None = None,
        callbacks: Callbacks = None,
        verbose: int = 2,
        nvprof_range: Sequence[int] = (-1, -1),
    ) -> History:
        loader = self._new_loader(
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
            acc_step=strategies.runs_per_update(self._strategy),
        )
        hooks.on_begin("train")
        logs: Logs = {}
        for epoch in range(epochs):
            logs = {}
            hooks.on_epoch_begin(epoch)
            # With the new executor, 2.6 trained one step more than it was told to.
            for step, feeds in enumerate(
                self._feeds_by_step(loader, steps_per_epoch and steps_per_epoch + 1)
            ):
                for feed in feeds:
                    with paddle.profiler.utils._nvprof_range(step, *nvprof_range):
                        hooks.on_batch_begin("train", step, logs)
                        run_logs = self.run(feed, mode="train")
                        logs = run_logs.after(epoch=epoch, step=step + 1, lr=self.optimizer.get_lr())
                        hooks.on_batch_end("train", step, logs)
            self._reset_metrics()
            if valid_data is not None and (epoch + 1) % valid_freq == 0:
                valid_logs = self.evaluate(
                    valid_data,
                    valid_sample_split,
                    batch_size,
                    valid_steps,
                    log_freq,
                    collate_fn,
                    callbacks,
                    verbose,
                )
                logs |= {f"val_{name}": value for name, value in valid_logs.items()}
                self.to_mode("train")
            hooks.on_epoch_end(epoch, logs)
        hooks.on_end("train", logs)
        return self.history

    def evaluate(
        self,
        valid_data: Dataset,
        valid_sample_split: int | None = None,
        batch_size: int | None = 1,
        steps: int | None = None,
        log_freq: int = 10,
        collate_fn: CollateFunction | None = None,
        callbacks: Callbacks = None,
        verbose: int = 2,
    ) -> Logs:
        loader = self._new_loader("eval", valid_data, valid_sample_split, batch_size, steps, collate_fn)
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
        test_data: Dataset,
        test_sample_split: int | None = None,
        batch_size: int | None = 1,
        steps: int | None = None,
        collate_fn: CollateFunction | None = None,
        callbacks: Callbacks = None,
        verbose: int = 2,
    ) -> list[list[Any]]:
        loader = self._new_loader("predict", test_data, test_sample_split, batch_size, steps, collate_fn)
        hooks = self._callbacks(callbacks, loader, verbose=verbose)
        hooks.on_begin("predict", {"steps": _step_count(loader, steps)})
        all_logs = list(self._infer("predict", loader, steps, hooks))
        hooks.on_end("predict", all_logs[-1] if all_logs else {})
        return [list(logs["outputs"].values()) for logs in all_logs]

    def _new_loader(
        self,
        mode: str,
        dataset: Dataset,
        sample_split: int | None,
        batch_size: int | None,
        steps: int | None,
        collate_fn: CollateFunction | None,
    ) -> Loader:
        return self._default_loader()(
            dataset,
            batch_size=batch_size,
            steps_per_epoch=steps,
            collate_fn=collate_fn,
            sample_split=sample_split,
            mode=mode,
        )

    def _infer(self, mode: str, loader: Loader, steps: int | None, hooks: CallbackList) -> Iterator[Logs]:
        logs: Logs = {}
        for step, feeds in enumerate(self._feeds_by_step(loader, steps)):
            for feed in feeds:
                hooks.on_batch_begin(mode, step, logs)
                logs = {"step": step + 1, **self.run(feed, mode=mode)}
                yield logs
            hooks.on_batch_end(mode, step, logs)

    def _feeds_by_step(self, loader: Loader, max_steps: int | None) -> Iterator[list[Feed]]:
        """For each step, the feeds of its runs."""
        if not isinstance(loader, GeneratorLoader):
            for (feed,) in islice(loader, max_steps or None):
                yield split_feed(feed, strategies.runs_per_update(self._strategy))
            return
        try:
            for _ in loader:
                yield [loader.next_feed()]
        except EndOfData:
            return

    def _callbacks(self, callbacks: Callbacks, loader: Loader, **options: object) -> CallbackList:
        batch_size, metrics = loader.batch_size or 1, self._metric_names()
        return config_callbacks(
            as_list(callbacks), engine=self, batch_size=batch_size, metrics=metrics, **options
        )

    def _metric_names(self) -> list[str]:
        names = [name for metric in self._metrics for name in as_list(metric.name())]
        return ["loss", *names] if self._loss else names

    def _reset_metrics(self) -> None:
        for metric in self._metrics:
            metric.reset()


def _step_count(loader: Loader, given: int | None) -> int | None:
    return loader._steps if isinstance(loader, GeneratorLoader) else len(loader) if given is None else given
