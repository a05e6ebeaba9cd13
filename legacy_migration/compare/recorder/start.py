"""The script that each rank runs: `python start.py SETTINGS`."""

import importlib
import importlib.util
import os
import sys

_ALIAS = "legacy_migration_recorder"  # under its own name it would import the packages above it


def main() -> None:
    specification = importlib.util.spec_from_file_location(
        _ALIAS, os.path.join(os.path.dirname(os.path.abspath(__file__)), "__init__.py")
    )
    assert specification
    sys.modules[_ALIAS] = importlib.util.module_from_spec(specification)
    sys.path[0] = os.devnull  # our modules must not hide others; the job's folder goes here
    importlib.import_module(f"{_ALIAS}.job").record(sys.argv[1])


if __name__ == "__main__":
    main()
