"""A trainer's DataLoader as a resumable one."""

from paddle_ucx.backend import loaders, places
from paddle_ucx.backend.loaders import Loader
from paddle_ucx.data import samplers
from paddle_ucx.data.data_loader import DataLoader
from paddle_ucx.data.fetcher import Source
from paddle_ucx.data.iterable import IterableLoader
from paddle_ucx.data.loader import ResumableLoader
from paddle_ucx.data.map_style import MapStyleLoader
from paddle_ucx.data.order import Batching
from paddle_ucx.integrations.adapter import TrainingArguments
from paddle_ucx.integrations.data_record import LoaderConfig


def can_read(loader: object) -> bool:
    return loaders.is_plain(loader) or getattr(type(loader), "__iter__", None) is DataLoader.__iter__


def resumable(loader: Loader, args: TrainingArguments) -> ResumableLoader:
    if isinstance(loader, DataLoader):
        return loader.resumable()
    if loaders.is_iterable(loader):
        return _iterable(loader, args)
    sampler, dataset = loader.batch_sampler, loader.dataset
    job = Batching(args.per_device_train_batch_size, args.dataset_world_size, args.dataset_rank)
    order = samplers.order_of(sampler, len(dataset)) if hasattr(dataset, "__len__") else None
    # PaddleFormers shuffles on the device, and a job that came back on another kind would get another order.
    is_on_device = order is not None and order.device != places.HOST
    batching = samplers.batching_of(sampler, job)
    return MapStyleLoader(_source(loader, dataset, batching, args), batching, is_on_device)


def config_of(loader: ResumableLoader, args: TrainingArguments) -> LoaderConfig:
    length = None if isinstance(loader, IterableLoader) else len(loader.source.loader)
    return LoaderConfig(
        length,
        min(args.gradient_accumulation_steps, length or args.gradient_accumulation_steps),
        loader.batching.batch_size,
        args.dataset_world_size,
        args.dataset_rank,
        loader.batching.replicas != args.dataset_world_size,
    )


def _iterable(loader: Loader, args: TrainingArguments) -> IterableLoader:
    dataset, shows = loader.dataset, args.local_process_index == 0 and not args.disable_tqdm
    size = loader.batch_size or 1
    iterate = type(dataset).__iter__
    is_shard = getattr(iterate, "__qualname__", "") == "IterableDatasetShard.__iter__"
    if is_shard and iterate.__module__.endswith(".trainer.trainer_utils") and dataset.batch_size == size:
        # The libraries' wrapper would hide the position in the stream, and the dataset's state.
        batching = Batching(size, dataset.num_processes, dataset.process_index, dataset.drop_last)
        return IterableLoader(_source(loader, dataset.dataset, batching, args), batching, shows, fills=True)
    batching = Batching(size, drop_last=loader.drop_last)
    return IterableLoader(_source(loader, dataset, batching, args), batching, shows)


def _source(loader: Loader, dataset: object, batching: Batching, args: TrainingArguments) -> Source:
    return Source(loader, dataset, args.seed, replica=args.dataset_rank if batching.replicas == 1 else 0)
