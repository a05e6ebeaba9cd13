"""Loads and saves at a URL, on MinIO on loopback, against bare obstore and against safetensors through s3fs.

Each peer runs with several settings, and counts with its best. Only ours checks checksums and fills a model.
"""

import argparse
import shutil
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median

import numpy as np
import obstore
import paddle
import s3fs
import safetensors.numpy
from obstore.store import S3Store

import paddle_ucx as ucx
from tests.storage import minio

MIB = 1 << 20
OURS, BARE, S3FS = "paddle-ucx", "bare obstore", "safetensors, s3fs"
TENSOR_SHAPE = 2048, 2048


def in_threads(threads, call, values):
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(call, values))


def readers(bucket, store, files, state):
    """By contender and setting."""
    key = f"{bucket.files_prefix('read')}/model-00001-of-00001.safetensors"
    path, size = f"{bucket.name}/{key}", obstore.head(store, key)["size"]

    def bare(threads, step, is_streamed):
        def get(start):  # the bytes are dropped
            reply = obstore.get(store, key, options={"range": (start, start + step)})
            return sum(map(len, reply.stream(MIB // 4))) if is_streamed else len(reply.bytes())

        assert sum(in_threads(threads, get, range(0, size, step))) == size

    def whole(**options):
        assert len(safetensors.numpy.load(files.cat_file(path, **options))) == len(state)

    def by_ranges(requests, step):
        starts = list(range(0, size, step))
        ends = [min(start + step, size) for start in starts]
        parts = files.cat_ranges([path] * len(starts), starts, ends, batch_size=requests)
        assert len(safetensors.numpy.load(b"".join(parts))) == len(state)

    calls = {(OURS, "load_into"): partial(ucx.load_into, state, f"{bucket.url}/read", progress=False)}
    for threads, mib, is_streamed in product((2, 4, 8), (4, 16, 64), (False, True)):
        setting = f"{threads} threads, {mib} MiB{', streamed' * is_streamed}"
        calls[BARE, setting] = partial(bare, threads, mib * MIB, is_streamed)
    calls[S3FS, "cat_file"] = whole
    calls[S3FS, "cat_file, 1 request"] = partial(whole, max_concurrency=1)
    for requests, mib in (4, 4), (8, 16):
        calls[S3FS, f"cat_ranges, {requests} requests, {mib} MiB"] = partial(by_ranges, requests, mib * MIB)
    return calls


def writers(bucket, store, files, state, arrays):
    content = safetensors.numpy.save(arrays)  # bare obstore starts from the file's bytes

    def through_s3fs(requests, step):
        encoded = safetensors.numpy.save(arrays)
        files.pipe_file(f"{bucket.name}/written/file", encoded, chunksize=step, max_concurrency=requests)

    calls = {(OURS, "save"): partial(ucx.save, f"{bucket.url}/written", state)}
    for requests, mib in (4, 16), (12, 8), (8, 50):
        setting = f"{requests} requests, {mib} MiB"
        calls[BARE, setting] = partial(
            obstore.put, store, "written/file", content, chunk_size=mib * MIB, max_concurrency=requests
        )
        calls[S3FS, setting] = partial(through_s3fs, requests, mib * MIB)
    return calls


def compare(title, calls, size, repeats, before_each=lambda: None):
    """In rounds, so that a slow spell does not fall on one contender. The first round only warms up."""
    seconds, cpu = defaultdict(list), defaultdict(list)
    for _ in range(1 + repeats):
        for name, call in calls.items():
            before_each()
            started, cpu_started = time.perf_counter(), time.process_time()
            call()
            seconds[name].append(time.perf_counter() - started)
            cpu[name].append(time.process_time() - cpu_started)
    medians = {name: median(times[1:]) for name, times in seconds.items()}
    best = [min((name for name in calls if name[0] == who), key=medians.get) for who in (OURS, BARE, S3FS)]
    print(f"\n{title:20} {'best setting':34} GB/s  CPU s  ours/this")
    for name in best:
        speed, ratio = size / medians[name] / 1e9, medians[name] / medians[best[0]]
        print(f"{name[0]:20} {name[1]:34} {speed:4.2f}  {median(cpu[name][1:]):5.2f}  {ratio:9.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tensors", type=int, default=64, help="of 16 MiB each (default: %(default)s)")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", choices=["read", "write"])
    parser.add_argument("--folder", help="where MinIO keeps the objects (default: the temporary folder)")
    arguments = parser.parse_args()
    generator = np.random.default_rng(0)
    arrays = {f"w{n}": generator.random(TENSOR_SHAPE, np.float32) for n in range(arguments.tensors)}
    state = {key: paddle.to_tensor(array) for key, array in arrays.items()}
    size = sum(array.nbytes for array in arrays.values())
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder, minio.server(folder) as endpoint:
        minio.use(endpoint)
        bucket = minio.Bucket(endpoint, "benchmark")
        store = S3Store(bucket.name, client_options={"allow_http": True, "timeout": "300s"})
        files = s3fs.S3FileSystem(
            key=minio.KEY_ID,
            secret=minio.SECRET,
            endpoint_url=endpoint,
            client_kwargs={"region_name": "us-east-1"},
        )
        print(f"{size / 1e9:.2f} GB in {len(state)} tensors, median of {arguments.repeats}")

        def clear():
            for key in bucket.keys("written"):
                bucket.delete(key)
            # MinIO would free the space only after minutes.
            for deleted in Path(folder, "data/.minio.sys/tmp/.trash").iterdir():
                shutil.rmtree(deleted, ignore_errors=True)

        if arguments.only != "write":
            ucx.save(f"{bucket.url}/read", state)
            for tensor in state.values():
                tensor.zero_()
            compare("Read", readers(bucket, store, files, state), size, arguments.repeats)
            assert all(np.array_equal(state[key].numpy(), array) for key, array in arrays.items())
        if arguments.only != "read":
            compare("Write", writers(bucket, store, files, state, arrays), size, arguments.repeats, clear)


if __name__ == "__main__":
    main()
