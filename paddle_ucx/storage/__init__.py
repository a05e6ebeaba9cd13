"""Every call to a filesystem, and the transaction that commits a save.

A checkpoint is addressed by `pathlib.Path`, and in an object store by its subclass `Url`.
The functions here pass each call to the path's `Storage`.
"""

from paddle_ucx.storage.base import Status, Storage
from paddle_ucx.storage.failures import is_damage
from paddle_ucx.storage.lookup import committed_folder, files_folder, is_unfinished
from paddle_ucx.storage.operations import (
    cached_listings,
    can_list,
    create,
    delete,
    existing_path,
    exists,
    is_folder,
    link_target,
    local_folder,
    make_folder,
    names_in,
    put,
    read_bytes,
    real_path,
    status,
    sync,
    sync_folder,
    wait_until_visible,
    write_file,
)
from paddle_ucx.storage.registry import (
    PathLike,
    as_path,
    for_user,
    is_networked,
    is_path,
    register,
    storage_for,
    unregister,
)
from paddle_ucx.storage.removal import discard
from paddle_ucx.storage.reports import can_hold_report, read_report, write_report
from paddle_ucx.storage.urls import is_url

__all__ = [
    "PathLike",
    "Status",
    "Storage",
    "as_path",
    "cached_listings",
    "can_hold_report",
    "can_list",
    "committed_folder",
    "create",
    "delete",
    "discard",
    "existing_path",
    "exists",
    "files_folder",
    "for_user",
    "is_damage",
    "is_folder",
    "is_networked",
    "is_path",
    "is_unfinished",
    "is_url",
    "link_target",
    "local_folder",
    "make_folder",
    "names_in",
    "put",
    "read_bytes",
    "read_report",
    "real_path",
    "register",
    "status",
    "storage_for",
    "sync",
    "sync_folder",
    "unregister",
    "wait_until_visible",
    "write_file",
    "write_report",
]
