"""Report versions and devices, and try the RNG and the loader on each device."""

import argparse
import platform
from collections.abc import Callable
from importlib.metadata import PackageNotFoundError, version

from paddle_ucx import __version__
from paddle_ucx.console import FINE, FOUND, print_json, print_line, print_table

_PACKAGES = ("numpy", "safetensors", "paddlenlp", "paddleformers")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", action="append", help="try only this one, such as gpu:0; may be repeated")


def run(arguments: argparse.Namespace) -> int:
    # Here, so that the other commands start without Paddle.
    from paddle_ucx.backend.versions import paddle_version
    from paddle_ucx.cli import roundtrips

    versions = {"paddle-ucx": __version__, "python": platform.python_version(), "paddle": paddle_version()}
    versions |= {name: found for name in _PACKAGES if (found := _installed(name))}
    devices = roundtrips.chosen_devices(arguments.device)
    if not arguments.json:
        print_table(list(versions.items()))
    results = {}
    for device in devices:
        results[device] = {name: _attempt(check, device) for name, check in roundtrips.CHECKS.items()}
        # Device by device: a driver that crashes on one leaves the others' lines on the screen.
        if not arguments.json:
            for name, result in results[device].items():
                print_line(f"{device:7} {name:5} {'ok' if result['ok'] else 'FAILED'}: {result['detail']}")
    passed = all(result["ok"] for checks in results.values() for result in checks.values())
    if arguments.json:
        print_json({"ok": passed, "versions": versions, "devices": results})
    return FINE if passed else FOUND


def _installed(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def _attempt(check: Callable[[str], str], device: str) -> dict[str, object]:
    try:
        return {"ok": True, "detail": check(device)}
    except Exception as error:  # one device's fault must not hide the others' results
        return {"ok": False, "detail": f"{type(error).__name__}: {' '.join(str(error).split())}"}
