"""Loads at another layout than the saved one, beside those at the same. Run with `make bench-reshard`."""

import argparse
import tempfile
from pathlib import Path

from tests.benchmarks import resharding_rank
from tests.benchmarks.checkpoints import Checkpoint, llama_shapes
from tests.benchmarks.loading import LLAMAS, Bench
from tests.plugin_device import with_devices
from tests.processes import launch

# By label, how the ranks cut the weights, and their number.
LAYOUTS = {
    "whole": ("tensor", 1),
    "tensor parallel 2": ("tensor", 2),
    "tensor parallel 4": ("tensor", 4),
    "stage 3 on 3": ("stage3", 3),
}


class RankFiles(Checkpoint):
    """The files of all layouts, each in a subfolder."""

    @property
    def files(self):
        return sorted(map(str, self.folder.glob("*/*.safetensors")))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=LLAMAS, default="2 GB")
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--folder", help="where to write four checkpoints of that size; it must be on a disk")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as name:
        folder, layers = Path(name), LLAMAS[arguments.size][0]
        for label, (cut, ranks) in LAYOUTS.items():
            # Stage 3 needs a device.
            where = {"devices": "0,1,2", "env": with_devices(3)} if cut == "stage3" else {"ranks": ranks}
            launch(resharding_rank.__file__, folder / label, cut, layers, logs=folder / "logs", **where)
        bench, checkpoint = Bench(folder, arguments.repeats), RankFiles(folder, llama_shapes(layers))
        for same, (_, ranks) in list(LAYOUTS.items())[:3]:
            peers = {
                f"from {label}": ("ucx_rank", [{"subfolder": label, "ranks": ranks}])
                for label in sorted(LAYOUTS, key=lambda label: label != same)
            }
            bench.compare(f"load_into, warm, the last rank of {ranks}", checkpoint, peers)


if __name__ == "__main__":
    main()
