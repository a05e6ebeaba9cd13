"""Limits that the kernel puts on a rank: how long it lives, and where it may write."""

from __future__ import annotations

import ctypes
import fcntl
import os
import re
import signal
import struct
import sys
from functools import partial
from typing import Any

from .overlay import SHARED_MEMORY
from .settings import Settings

# Caches of generated code, kernels and public datasets. Native code and compilers write them.
_CACHES = "~/.cache/paddle", "~/.cache/paddle_extensions", "~/.nv"
_SYSTEM = "/dev", "/proc", "/sys"

# From linux/landlock.h and linux/prctl.h
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_FOR_VERSION = _PATH_BENEATH = 1
_NO_NEW_PRIVILEGES = 38
_WRITE, _REMOVE_AND_MAKE, _REFER, _TRUNCATE = 1 << 1, 0b1_1111_1111 << 4, 1 << 13, 1 << 14

_CHANGES_FILES = re.compile(r"(?<![\w.-])(rm|rmdir|mv|cp|ln|rsync|tee|truncate|dd)\s|>(?!>|&|\s*/dev/)")


def end_with_compare(settings: Settings) -> None:
    """Leave a process that kills this rank and its workers once `compare` unlocks the file, or is killed.

    Paddle's launcher gives each rank a session of its own, where no signal to the launcher arrives.
    """
    fcntl.flock(os.open(settings.ranks_lock_path, os.O_RDONLY), fcntl.LOCK_SH)
    if os.getpgrp() != os.getpid():
        os.setpgid(0, 0)
    if child := os.fork():
        os.waitpid(child, 0)
        return
    try:
        if not os.fork():  # a grandchild, so that the job has no child that it does not know
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            try:
                fcntl.flock(os.open(settings.lock_path, os.O_RDONLY), fcntl.LOCK_SH)
            finally:
                os.killpg(0, signal.SIGKILL)
    finally:
        os._exit(0)


def writable_folders(settings: Settings) -> list[str]:
    """Where the job's writes are not redirected."""
    folders = [settings.folder, settings.temporary, *settings.writable, *map(os.path.expanduser, _CACHES)]
    return [*map(os.path.realpath, folders), *_SYSTEM]


def forbid_writes(settings: Settings) -> bool:
    """Stop what redirection cannot reach: native code and other programs. Returns whether Landlock can."""
    libc = ctypes.CDLL(None, use_errno=True)

    def call(*arguments: int | bytes) -> int:
        return int(
            libc.syscall(*(ctypes.c_long(item) if isinstance(item, int) else item for item in arguments))
        )

    version = call(_CREATE_RULESET, 0, 0, _ASK_FOR_VERSION)
    if version < 1:
        sys.addaudithook(partial(refuse_file_commands, "/"))
        return False
    # Loaders need to write there, and Landlock cannot tell their files from a checkpoint.
    sys.addaudithook(partial(refuse_file_commands, SHARED_MEMORY))
    rights = _WRITE | _REMOVE_AND_MAKE | _REFER * (version >= 2) | _TRUNCATE * (version >= 3)
    ruleset = _checked(call(_CREATE_RULESET, struct.pack("=Q", rights), 8, 0))
    if os.access(os.path.expanduser("~"), os.W_OK):
        os.makedirs(os.path.expanduser(_CACHES[0]), exist_ok=True)  # `to_static` could not make it later
    for folder in filter(os.path.isdir, writable_folders(settings)):
        descriptor = os.open(folder, os.O_PATH)
        _checked(call(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0))
        os.close(descriptor)
    _checked(libc.prctl(*map(ctypes.c_ulong, (_NO_NEW_PRIVILEGES, 1, 0, 0, 0))))
    _checked(call(_RESTRICT_SELF, ruleset, 0))
    os.close(ruleset)
    return True


def refuse_file_commands(folder: str, event: str, arguments: tuple[Any, ...]) -> None:
    """An audit hook for a folder that Landlock does not guard. It refuses commands that destroy files."""
    if event not in ("os.system", "subprocess.Popen"):
        return
    command = arguments[0 if event == "os.system" else 1]
    words = command if isinstance(command, (list, tuple)) else [command]
    text = " ".join(map(os.fsdecode, words))
    if (folder in text or os.getcwd().startswith(folder)) and (match := _CHANGES_FILES.search(text)):
        raise PermissionError(
            f"compare runs no command with `{match[0].strip()}`, since it may change your files"
        )


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), "Landlock: " + os.strerror(ctypes.get_errno()))
    return result
