"""What makes a folder from `save` readable by the `from_pretrained` of an adapter model.

All kinds of adapter, in both libraries and under every load format, read a pickle beside their configuration.
"""

from collections import defaultdict
from pathlib import Path

from paddle_ucx.backend import adapters, layers, ranks
from paddle_ucx.backend.layers import Layer

_STAGE = ".stage"


def write_weights(folder: Path, adapter: Layer) -> None:
    """On every rank. The loader takes a file for each tensor-parallel rank."""
    kind = adapters.kind_of(adapter)
    if not ranks.is_first_replica() or not _is_readable(adapter):
        return
    if kind == "reft":
        adapter.save_pretrained(str(folder))
        return
    group = ranks.tensor_parallel_group()
    variant = f".tp{group.index(ranks.rank()):02}" if len(group) > 1 else ""
    stage = f"{_STAGE}{ranks.pipeline_stage()}" if ranks.is_pipeline() else ""
    with adapters.as_plain_lora(adapter):
        state = adapters.trained_state(adapter) | adapters.random_projections(adapter)
        adapters.write_pickle(state, folder / f"{kind}_model_state{variant}.pdparams{stage}")


def finish(folder: Path, adapter: Layer) -> None:
    """On rank 0, once every rank has written."""
    stages = defaultdict(list)
    for path in sorted(folder.glob(f"*{_STAGE}*")):
        stages[path.with_suffix("")].append(path)
    for joined, paths in stages.items():
        adapters.write_pickle(
            {key: values for path in paths for key, values in adapters.read_own_pickle(path).items()}, joined
        )
        for path in paths:
            path.unlink()
    # Without it the loader raises. With it and no weights, it would make a new adapter.
    if adapters.kind_of(adapter) != "reft" and _is_readable(adapter):
        with adapters.as_plain_lora(adapter):
            adapters.write_config(adapter, folder)


def _is_readable(adapter: Layer) -> bool:
    """No loader joins the shards of sharding stage 3 or of expert parallelism."""
    weights = adapters.trained_state(adapter).values()
    return not any(layers.is_split_among_replicas(tensor) for tensor in weights)
