"""What the emulated MLU copies to the host. With `bounded_downloads` it refuses a copy of over 32 MiB."""

import ctypes
from contextlib import contextmanager
from dataclasses import dataclass

from tests.plugin_device import library


@dataclass
class Downloads:
    """The sizes of the copies to the host in a block, in bytes."""

    total: int = 0
    largest: int = 0


@contextmanager
def counted():
    """Yields a `Downloads`, which is filled when the block ends."""
    take_total, take_largest = (
        library().emulated_take_downloaded_bytes,
        library().emulated_take_largest_download,
    )
    take_total.restype = take_largest.restype = ctypes.c_size_t
    take_total(), take_largest()
    copies = Downloads()
    yield copies
    copies.total, copies.largest = take_total(), take_largest()
