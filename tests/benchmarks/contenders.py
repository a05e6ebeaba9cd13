"""The ways to load a checkpoint. Each one prepares, then returns the function that is timed."""

import ctypes
import os
import time
from collections import ChainMap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import paddle
import safetensors.paddle

from paddle_ucx import load, load_into
from paddle_ucx.checkpoint.formats.headers import read_header
from tests.benchmarks.checkpoints import contents, shard_of, slices_of
from tests.processes import memory_mb, reset_peak_memory


def ucx(checkpoint, target, threads=None, latency=0):
    if latency:
        preadv = os.preadv
        os.preadv = lambda *arguments: time.sleep(latency) or preadv(*arguments)
    if target is None:
        return lambda: load(checkpoint.folder, threads=threads)
    return lambda: load_into(target, checkpoint.folder, threads=threads)


def ucx_rank(checkpoint, target, ranks=4, subfolder=""):
    """The last tensor-parallel rank."""
    slices = slices_of(ranks - 1, ranks)
    return lambda: load_into(target, checkpoint.folder / subfolder, slices=slices)


def bare_preadv(checkpoint, target, threads, chunk_mb):
    """The ceiling: headers, addresses and descriptors are ready before the clock starts."""
    calls, chunk = [], chunk_mb << 20
    for name in checkpoint.files:
        fd = os.open(name, os.O_RDONLY)
        for tensor in sorted(
            read_header(Path(name)).tensors.values(), key=lambda tensor: tensor.only_chunk.byte_offset
        ):
            memory = memoryview((ctypes.c_char * tensor.nbytes).from_address(target[tensor.key].data_ptr()))
            for at in range(0, len(memory), chunk):
                calls.append((fd, [memory[at : at + chunk]], tensor.only_chunk.byte_offset + at))
    pending = iter(calls)

    def run():
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(lambda _: [os.preadv(*call) for call in pending], range(threads)))

    return run


def safetensors_mmap(checkpoint, target, threads=1):
    def load_file(name):
        mapped = safetensors.paddle.load_file(name)
        if target is None:
            return {key: tensor.clone() for key, tensor in mapped.items()}
        for key, tensor in mapped.items():
            target[key].copy_(tensor, True)
        return {}

    def run():
        with ThreadPoolExecutor(threads) as pool:
            return dict(ChainMap(*pool.map(load_file, checkpoint.files)))

    return run


def paddlenlp(checkpoint, target, threads):
    from paddlenlp.transformers.model_utils import load_state_dict
    from paddlenlp.utils.log import logger

    logger.disable()
    os.environ["LOAD_STATE_DICT_THREAD_NUM"] = str(threads)

    def run():
        loaded = {}
        for name in checkpoint.files:
            loaded.update(load_state_dict(name))
            while target is not None and loaded:
                key, tensor = loaded.popitem()
                target[key].set_value(tensor)
        return loaded

    return run


def fastsafetensors(checkpoint, target):
    from fastsafetensors import SafeTensorsFileLoader

    def run():
        loader = SafeTensorsFileLoader(None, "cpu", nogds=True, framework="paddle")
        loader.add_filenames({0: checkpoint.files})
        buffers = loader.copy_files_to_device()
        loaded = {key: buffers.get_tensor(key) for key in loader.get_keys()}
        for key in target or ():
            target[key].copy_(loaded[key], True)
        run.owners = loader, buffers  # its tensors are views of these
        return loaded

    return run


def dist_load_state_dict(checkpoint, target, safetensors, sharded):
    state = target
    if sharded:  # as PaddleFormers passes it
        state = {
            key: paddle.distributed.ShardedWeight(key, tensor, shape, shape, (0,) * len(shape))
            for key, tensor in target.items()
            for shape in [tuple(tensor.shape)]
        }
    return lambda: paddle.distributed.load_state_dict(state, str(checkpoint.folder), safetensors=safetensors)


def paddle_load(checkpoint, target, name, return_numpy):
    model = paddle.nn.Layer()
    model._state_dict_impl = lambda *_, **__: target  # a Layer cannot have dots in its own keys
    return lambda: model.set_state_dict(paddle.load(str(checkpoint.folder / name), return_numpy=return_numpy))


def measure(name, options, checkpoint, into, cold, check):
    """Seconds and extra resident MB of one load. To be called in a new process."""
    contender, target = globals()[name], None
    ranks = options.get("ranks", 4) if contender is ucx_rank else 1

    def shard(key, array):
        return shard_of(key, array, ranks - 1, ranks)

    if into:
        shapes = {
            key: shard(key, np.broadcast_to(0, shape)).shape for key, shape in checkpoint.shapes.items()
        }
        target = {key: paddle.ones(shape, "float16") for key, shape in shapes.items()}
    run = contender(checkpoint, target, **options)
    if cold:
        checkpoint.evict()
    before = reset_peak_memory()
    started = time.perf_counter()
    loaded = run()
    seconds = time.perf_counter() - started
    extra = memory_mb("VmHWM") - before
    for key, shape in checkpoint.shapes.items() if check else ():
        expected = shard(key, contents(key, shape))
        assert np.array_equal((target or loaded)[key].numpy().view("u2"), expected.view("u2")), (name, key)
    return seconds, extra
