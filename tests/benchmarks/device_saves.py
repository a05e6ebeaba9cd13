"""`save` from the emulated MLU, beside the same from the CPU. Run with `make bench-device`."""

import argparse
import os
import shutil
import tempfile
import time
from pathlib import Path
from statistics import median

from tests import plugin_device
from tests.processes import in_new_process, memory_mb, reset_peak_memory

SHAPE = 12_288, 4096  # 192 MiB in float32


def save(device, folder):
    """Seconds, extra peak MB, and the bytes copied to the host for each one saved."""
    import numpy as np
    import paddle

    import paddle_ucx as ucx
    from tests.plugin_device import downloads
    from tests.samples import assert_same, reference

    array = np.random.default_rng(0).random(SHAPE, np.float32)
    paddle.set_device(device)
    state = {"w": paddle.to_tensor(array)}
    ucx.save(folder / "imports", {"w": paddle.to_tensor([1.0])})
    os.sync()
    before, started = reset_peak_memory(), time.perf_counter()
    with downloads.counted() as copies:
        ucx.save(folder / "saved", state)
    seconds, extra = time.perf_counter() - started, memory_mb("VmHWM") - before
    assert_same(reference(folder / "saved"), {"w": array})
    shutil.rmtree(folder / "saved")
    return seconds, extra, copies.total / array.nbytes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--folder", help="where to write 200 MB; it must be on a disk")
    arguments = parser.parse_args()
    os.environ.update(plugin_device.build_once(), GLOG_minloglevel="1")
    runs = {"cpu": [], "mlu:0": []}
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        for _ in range(arguments.repeats + 1):
            for device, results in runs.items():
                results.append(in_new_process(save, device, Path(folder)))
    on_cpu = median(seconds for seconds, _, _ in runs["cpu"][1:])
    for device, results in runs.items():
        times, extras, copied = zip(*results[1:], strict=True)
        print(
            f"{device:6} {median(times) * 1e3:.0f} ms ({min(times) * 1e3:.0f}-{max(times) * 1e3:.0f}), "
            f"{median(times) / on_cpu:.2f}x, at most {max(extras):.0f} MB extra, "
            f"each byte copied {max(copied):g} times"
        )


if __name__ == "__main__":
    main()
