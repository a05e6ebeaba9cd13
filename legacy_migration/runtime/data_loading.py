"""The Engine's methods that make loaders, and what `batch_size` means to them."""

from collections.abc import Callable, Sequence

from paddle.io import Dataset

from legacy_migration.runtime import strategy as strategies
from legacy_migration.runtime.base import EngineBase, as_feed
from legacy_migration.runtime.loaders import (
    BatchLoader,
    CollateFunction,
    DataShard,
    Feed,
    GeneratorLoader,
    Loader,
    split_feed,
)
from legacy_migration.runtime.specs import divide_batch_size


class DataLoading(EngineBase):
    """The part of the Engine that makes loaders."""

    def dataloader(
        self,
        dataset: Dataset,
        batch_size: int | None = 1,
        shuffle: bool = False,
        drop_last: bool = True,
        collate_fn: CollateFunction | None = None,
        num_workers: int = 0,
        use_buffer_reader: bool = True,
        use_shared_memory: bool = True,
        timeout: int = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        epochs: int = 1,
        steps_per_epoch: int | None = None,
        sample_split: int | None = 1,
        mode: str | None = None,
        places: object = None,
    ) -> BatchLoader:
        """As on 2.6, `epochs` and `steps_per_epoch` have no effect here."""
        layout = self._build_for(dataset, sample_split, batch_size, mode)
        return BatchLoader(
            dataset,
            list(self._program().feed_specs),
            DataShard(layout.batch_part, layout.batch_parts),
            self._validate_batch_size(batch_size),
            shuffle=shuffle,
            drop_last=drop_last,
            collate_fn=collate_fn,
            num_workers=num_workers,
            use_buffer_reader=use_buffer_reader,
            use_shared_memory=use_shared_memory,
            timeout=timeout,
            worker_init_fn=worker_init_fn,
            places=places,
        )

    def dataloader_from_generator(
        self,
        dataset: Dataset,
        capacity: int = 70,
        use_double_buffer: bool = True,
        iterable: bool = True,
        use_multiprocess: bool = False,
        drop_last: bool = True,
        batch_size: int | None = 1,
        epochs: int = 1,
        steps_per_epoch: int | None = None,
        collate_fn: CollateFunction | None = None,
        sample_split: int | None = 1,
        mode: str | None = None,
    ) -> GeneratorLoader:
        self._build_for(dataset, sample_split, batch_size, mode)
        return self._prepare_dataloader_from_generator(
            dataset,
            capacity,
            drop_last=drop_last,
            batch_size=self._validate_batch_size(batch_size),
            steps_per_epoch=steps_per_epoch,
            collate_fn=collate_fn,
        )

    def _prepare_dataloader_from_generator(
        self,
        dataset: Dataset,
        capacity: int | None = None,
        use_double_buffer: bool = True,
        iterable: bool = True,
        return_list: bool = False,
        use_multiprocess: bool = False,
        drop_last: bool = True,
        batch_size: int | None = 1,
        epochs: int = 1,
        steps_per_epoch: int | None = None,
        collate_fn: CollateFunction | None = None,
    ) -> GeneratorLoader:
        """Old jobs call this too. Its batch is one micro-batch of all replicas."""
        program, mode = self._program(), self._select_mode()
        shard = (
            DataShard(program.layout.batch_part, program.layout.batch_parts)
            if self._strategy.split_data
            else DataShard()
        )
        self._generator_loaders[mode] = GeneratorLoader(
            dataset,
            {name: shard if spec.is_sharded else DataShard() for name, spec in program.feed_specs.items()},
            batch_size=batch_size,
            batches_per_run=strategies.micro_batches_per_run(program.strategy),
            steps=steps_per_epoch,
            capacity=capacity or 70,
            drop_last=drop_last,
            collate_fn=collate_fn,
        )
        return self._generator_loaders[mode]

    def _validate_batch_size(self, batch_size: int | None) -> int | None:
        layout = self._program().layout
        parts = layout.batch_parts if self._new_executor else strategies.accumulation_steps(self._strategy)
        return None if batch_size is None else divide_batch_size(batch_size, parts)

    def _validate_batch(self, batch: object) -> Sequence[Feed | None]:
        """Old loops call this to split a batch of `dataloader` into the runs of one optimizer step."""
        return (
            [None]
            if batch is None
            else split_feed(as_feed(batch), strategies.runs_per_update(self._strategy))
        )

    def _default_loader(self) -> Callable[..., Loader]:
        return self.dataloader if self._new_executor else self.dataloader_from_generator
