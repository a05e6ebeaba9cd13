"""Show the checkpoints of an output folder, and the one that ucx.latest takes."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from paddle_ucx import storage
from paddle_ucx._util import console
from paddle_ucx._util.console import counted, error_fields, print_json, print_line, print_table, size_text
from paddle_ucx.errors import UnavailableError

if TYPE_CHECKING:
    from paddle_ucx.state.listing import Layout, Listed, Listing

_NOTES = {
    "none": "No checksum was read, so latest is that of ucx.latest(checksums=False).",
    "latest": "Checksums were read as far as ucx.latest reads them. --verify reads all.",
    "all": "All checksums were read.",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("output_dir", help="the folder that holds checkpoint-N")
    depth = parser.add_mutually_exclusive_group()
    depth.set_defaults(checksums="latest")
    for option, value, text in (
        ("--quick", "none", "read no checksums"),
        ("--verify", "all", "read all checksums"),
    ):
        depth.add_argument(option, dest="checksums", action="store_const", const=value, help=text)


def run(arguments: argparse.Namespace) -> int:
    from paddle_ucx.checkpoint.manifest import OnOtherNodesError
    from paddle_ucx.state.listing import listing_of  # the other commands start without NumPy

    output_dir = storage.as_path(arguments.output_dir)
    if not storage.exists(output_dir):
        raise UnavailableError(
            output_dir, "there is no such folder", "Name the folder that holds checkpoint-N"
        )
    listing = listing_of(output_dir, arguments.checksums)
    if listing.error and not listing.checkpoints:
        raise listing.error
    if arguments.json:
        print_json(
            {
                "path": arguments.output_dir,
                "checksums": arguments.checksums,
                "latest": listing.latest and str(listing.latest),
                "latest_error": listing.error and error_fields(listing.error),
                "checkpoints": [_as_json(listed, listing) for listed in listing.checkpoints],
            }
        )
    elif listing.checkpoints:
        _print(listing, _NOTES[arguments.checksums])
    else:
        print_line(f"{output_dir} holds no checkpoint, so ucx.latest gives None.")
    if isinstance(listing.error, OnOtherNodesError):
        listing = listing._replace(error=None)  # nothing is wrong with this node's part
    if isinstance(listing.error, UnavailableError):
        return console.FAILED
    states = {listed.state for listed in listing.checkpoints}
    return (
        console.FOUND if listing.error or states & {"damaged", "not finite", "unreadable"} else console.FINE
    )


def _as_json(listed: Listed, listing: Listing) -> dict[str, object]:
    return {
        "name": listed.path.name,
        "step": listed.step,
        "bytes": listed.nbytes,
        **listed.layout._asdict(),
        "has_manifest": listed.has_manifest,
        "checksums_read": listed.checksums_read,
        "state": listed.state,
        "error": listed.error and error_fields(listed.error),
        "latest": listed.path == listing.latest,
    }


def _print(listing: Listing, note: str) -> None:
    rows = [
        (
            listed.path.name,
            str(listed.step),
            "?" if listed.nbytes is None else size_text(listed.nbytes),
            listed.layout.format or "?",
            _ranks_text(listed.layout),
            "-"
            if listed.error
            else "read"
            if listed.checksums_read
            else "not read"
            if listed.has_manifest
            else "none",
            listed.state + ("  <- latest" if listed.path == listing.latest else ""),
        )
        for listed in listing.checkpoints
    ]
    print_table([("name", "step", "size", "format", "layout", "checksums", "state"), *rows])
    for listed in listing.checkpoints:
        if listed.error and listed.state != "unfinished":
            print_line(f"{listed.error.subject}: {listed.error.cause}.")
    if listing.error:
        print_line(f"ucx.latest raises: {listing.error}")
    elif listing.latest is None:
        print_line("Nothing was committed, so ucx.latest gives None.")
    print_line(note)


def _ranks_text(layout: Layout) -> str:
    ranks = "?" if layout.world_size is None else counted(layout.world_size, "rank")
    degrees = " x ".join(f"{axis} {size}" for axis, size in (layout.degrees or {}).items())
    return f"{ranks}: {degrees}" if degrees else ranks
