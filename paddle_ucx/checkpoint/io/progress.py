"""The progress bar of a reader."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from paddle_ucx.checkpoint.io.reader import Reader


@contextmanager
def progress_bar(reader: Reader, title: str, sizes: Iterable[int], shown: bool | None) -> Iterator[None]:
    """`sizes` add up to the stored bytes that it will read. By default only a terminal gets a bar."""
    if shown is None:
        shown = hasattr(sys.stderr, "isatty") and sys.stderr.isatty()
    if not shown:
        yield
        return
    from tqdm import tqdm  # slow to import, and most jobs have no terminal

    with tqdm(desc=title, total=sum(sizes), unit="B", unit_scale=True) as bar:
        reader.on_progress = lambda bytes_read: bar.update(bytes_read - bar.n)
        yield
