"""Moves auto-parallel jobs written for Paddle 2.6 off the removed executor and dataloader.

Importing the package loads no Paddle and puts no old name back.
"""

from legacy_migration.errors import LegacyWarning, MigrationError

__all__ = ["LegacyWarning", "MigrationError", "install"]


def install() -> None:
    """Give this process Paddle 2.6's auto-parallel names. Call it before the job imports any of them."""
    from legacy_migration.runtime import compatibility

    compatibility.install()
