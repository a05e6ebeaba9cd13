"""Warnings that name the job's own file and line, once."""

import contextlib
import os
import sys
import warnings

import paddle
from paddle.jit.dy2static.origin_info import global_origin_info_map

import legacy_migration
import paddle_ucx
from legacy_migration.errors import LegacyWarning

_PACKAGES = tuple(package.__path__[0] + os.sep for package in (paddle, legacy_migration, paddle_ucx))
_warned: set[tuple[str, int, str]] = set()  # file, line and message


def is_library(filename: str) -> bool:
    return filename.startswith((*_PACKAGES, "<decorator-gen")) or filename == contextlib.__file__


def warn(message: str) -> None:
    """Once for each line of the job, whatever the warning filters remember."""
    frame = sys._getframe(1)
    while is_library((line := _source_line(frame.f_code.co_filename, frame.f_lineno))[0]) and frame.f_back:
        frame = frame.f_back
    if (*line, message) not in _warned:
        _warned.add((*line, message))
        warnings.warn_explicit(message, LegacyWarning, *line)


def _source_line(filename: str, number: int) -> tuple[str, int]:
    """While a model is traced, its code runs from a file that to_static has generated."""
    origin = global_origin_info_map.get((filename, number))
    return (origin.location.filepath, origin.location.lineno) if origin else (filename, number)
