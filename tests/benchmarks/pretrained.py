"""`from_pretrained` with and without `fast_loading`. Run with `make bench-pretrained`, for each library."""

import argparse
import os
import tempfile
import time
import warnings
from contextlib import nullcontext
from pathlib import Path
from statistics import median

from xxhash import xxh3_64

from tests.processes import in_new_process, memory_mb, reset_peak_memory

SIZES = {"vocab_size": 32000, "hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 16}
SIZES |= {"num_key_value_heads": 4, "max_position_embeddings": 2048}
LAYERS = 9  # 1.07 GB
FILES = 4
# Whether it runs under fast_loading, and its further arguments.
CONTENDERS = {
    "the library": (False, {}),
    "fast_loading": (True, {}),
    "the library, low_cpu_mem_usage": (False, {"low_cpu_mem_usage": True}),
    "fast_loading, low_cpu_mem_usage": (True, {"low_cpu_mem_usage": True}),
}


def write_folders(root, layers):
    """The arguments that each folder needs, by its name."""
    warnings.simplefilter("ignore")
    import paddle_ucx as ucx
    from tests.integrations.hub_folders import write_hub_folder
    from tests.integrations.runs import FORMERS, LIBRARY, models

    hub = write_hub_folder(
        root / "Hugging Face", dtype="bfloat16", files=FILES, num_hidden_layers=layers, **SIZES
    )
    if FORMERS:
        return LIBRARY, {hub.name: {}}
    with ucx.fast_loading():
        model = models.LlamaForCausalLM.from_pretrained(
            str(hub), convert_from_torch=True, low_cpu_mem_usage=True
        )
    model.save_pretrained(str(root / "pdparams"), max_shard_size="300MB")
    return LIBRARY, {hub.name: {"convert_from_torch": True}, "pdparams": {}}


def measure(folder, is_fast, options):
    """Seconds in all and in the model's constructor, MB beyond the weights, and their digest."""
    warnings.simplefilter("ignore")
    import paddle_ucx as ucx
    from tests.integrations.runs import models

    class Timed(models.LlamaForCausalLM):
        def __init__(self, config):
            building.append(-time.perf_counter())
            super().__init__(config)

        def _post_init(self, *arguments, **named):
            super()._post_init(*arguments, **named)
            building[-1] += time.perf_counter()

    building, paths = [], set(folder.iterdir())
    for path in paths:
        with path.open("rb") as file:
            while file.read(1 << 20):
                pass
    with ucx.fast_loading() if is_fast else nullcontext():
        before, started = reset_peak_memory(), time.perf_counter()
        try:
            model = Timed.from_pretrained(str(folder), **options)
        except (OSError, RuntimeError, ValueError) as error:
            if is_fast or "low_cpu_mem_usage" not in options:
                raise
            return type(error).__name__
        finally:
            seconds, peak = time.perf_counter() - started, memory_mb("VmHWM") - before
            for path in set(folder.iterdir()) - paths:  # what the library has left there
                path.unlink()
            os.sync()
    digest, nbytes = xxh3_64(), 0
    for weight in model.state_dict().values():
        if not weight._is_initialized():
            return "weights without memory"
        digest.update(values := weight.numpy().tobytes())
        nbytes += len(values)
    return seconds, building[0], peak - nbytes / 1e6, digest.hexdigest()


def compare(title, folder, options, repeats):
    """The contenders take turns, so that a slow spell of the machine falls on all."""
    runs = {label: [] for label in CONTENDERS}
    for _ in range(repeats):
        for label, (is_fast, more) in CONTENDERS.items():
            runs[label].append(in_new_process(measure, folder, is_fast, options | more))
    print(f"\n{title}, {sum(path.stat().st_size for path in folder.iterdir()) / 1e9:.2f} GB, warm")
    print(f"{'':32} {'seconds':>8} {'range':>12} {'of it loading':>14} {'extra MB':>9}")
    expected = runs["the library"][0][-1]
    for label, measurements in runs.items():
        if isinstance(measurements[0], str):
            print(f"{label:32} fails: {measurements[0]}", flush=True)
            continue
        seconds, building, extras, digests = zip(*measurements, strict=True)
        assert set(digests) == {expected}, f"{label} gives other weights"
        loading = median(total - built for total, built in zip(seconds, building, strict=True))
        spread = f"{min(seconds):.2f}-{max(seconds):.2f}"
        print(
            f"{label:32} {median(seconds):8.2f} {spread:>12} {loading:14.2f} {max(extras):9.0f}", flush=True
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--layers", type=int, default=LAYERS)
    parser.add_argument("--folder", help="where to write 3 GB of weights")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as root:
        library, folders = in_new_process(write_folders, Path(root), arguments.layers)
        for name, options in folders.items():
            compare(f"{library}, {name}", Path(root, name), options, arguments.repeats)


if __name__ == "__main__":
    main()
