"""Paddle's pickled formats, side by side with its own loaders. Run with `make bench-flex`."""

import argparse
import shutil
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path

from tests.benchmarks.checkpoints import Checkpoint, contents, llama_shapes
from tests.benchmarks.loading import LLAMAS, UCX, Bench
from tests.processes import in_new_process

WEIGHTS = "model_state.pdparams"


@dataclass
class PaddleCheckpoint(Checkpoint):
    """The same tensors, as Paddle itself saves them."""

    @property
    def files(self):
        return sorted(
            str(path) for path in self.folder.iterdir() if path.suffix not in (".json", ".metadata")
        )

    def save(self, kind):
        """`kind` is "flex", "flex_safetensors" or "pdparams"."""
        warnings.simplefilter("ignore")
        import paddle

        state = {key: paddle.to_tensor(contents(key, shape)) for key, shape in self.shapes.items()}
        if kind == "pdparams":
            paddle.save(state, str(self.folder / WEIGHTS))
        else:
            paddle.distributed.save_state_dict(state, str(self.folder), safetensors=kind != "flex")
        return self


class FlexBench(Bench):
    """The benchmark's cases, one a method."""

    def __init__(self, folder, repeats, size):
        super().__init__(folder, repeats)
        self._size = size

    def _saved(self, kind, folder=None):
        shapes = llama_shapes(LLAMAS[self._size][0])
        return in_new_process(PaddleCheckpoint(folder or self.folder / kind, shapes).save, kind)

    def flex(self, kind="flex"):
        settings = [{"safetensors": kind != "flex", "sharded": sharded} for sharded in (False, True)]
        peers = {"paddle-ucx": UCX, "dist.load_state_dict": ("dist_load_state_dict", settings)}
        checkpoint = self._saved(kind)
        self.compare(f"load_into, warm, {kind}", checkpoint, peers)
        shutil.rmtree(checkpoint.folder)

    def flex_safetensors(self):
        self.flex("flex_safetensors")

    def pdparams(self):
        settings = [{"name": WEIGHTS, "return_numpy": as_numpy} for as_numpy in (False, True)]
        peers = {"paddle-ucx": UCX, "load + set_state_dict": ("paddle_load", settings)}
        self.compare("load_into, warm, .pdparams", self._saved("pdparams"), peers)

    def both_formats(self):
        """What it costs to compare the two copies that a hub's folder has."""
        checkpoint = self.llama(self._size)
        self.compare("load_into, warm, safetensors alone", checkpoint, {"paddle-ucx": UCX})
        self._saved("pdparams", checkpoint.folder)
        self.compare("the same, beside an equal .pdparams", checkpoint, {"paddle-ucx": UCX})


def main():
    cases = ["flex", "flex_safetensors", "pdparams", "both_formats"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=cases, default=cases)
    parser.add_argument("--size", choices=LLAMAS, default="2 GB")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument(
        "--folder", help="where to write three checkpoints of that size; it must be on a disk"
    )
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        bench = FlexBench(Path(folder), arguments.repeats, arguments.size)
        for case in arguments.only:
            getattr(bench, case)()


if __name__ == "__main__":
    main()
