"""Does random things to the files below the current folder, and prints all that it sees."""

import glob
import json
import os
import random
import shutil
import sys
from pathlib import Path

import numpy as np

NAMES = ["a", "a/f", "a/b", "a/b/g", "a/new", "f", "link", "link/f", "link/b/g", "new", "new/f", "a/../f"]


def append(path, _):
    with open(path, "a") as file:
        file.write("more")
        return file.name


def in_folder(path, other):
    start = os.getcwd()
    os.chdir(path)
    try:
        Path("f").write_text(other)
        return os.path.relpath(os.getcwd(), start), sorted(os.listdir())
    finally:
        os.chdir(start)


def view():
    seen = {}
    for folder, folders, files in os.walk("."):
        for path in (os.path.join(folder, name) for name in folders + files):
            seen[path] = os.readlink(path) if os.path.islink(path) else os.path.isdir(path) or read(path)
    return seen


def read(path):
    return Path(path).read_bytes().hex()


ACTIONS = [
    append,
    in_folder,
    lambda path, _: read(path),
    lambda path, other: Path(path).write_text(other),
    lambda path, _: open(path, "x").close(),
    lambda path, _: os.truncate(path, 1),
    lambda path, _: os.path.isfile(path) and (os.chmod(path, 0o750) or oct(os.stat(path).st_mode)),
    lambda path, _: os.makedirs(path),
    lambda path, _: os.remove(path),
    lambda path, _: os.rmdir(path),
    lambda path, _: shutil.rmtree(path),
    os.replace,
    lambda path, other: shutil.copy2(path, other),
    lambda path, _: shutil.copytree(path, "copy", symlinks=True),
    lambda path, _: os.symlink("f", path),
    lambda path, _: sorted(os.listdir(path)),
    lambda path, _: sorted(glob.glob(path + "/*")),
    lambda path, _: sorted(map(str, Path(path).glob("*"))),
    lambda path, _: (os.path.exists(path), Path(path).is_dir(), os.path.relpath(os.path.realpath(path))),
    lambda path, _: np.save(path, np.arange(3)) or np.load(path + ".npy", mmap_mode="r").tolist(),
]

for tree in sorted(os.listdir(sys.argv[1])):
    os.chdir(os.path.join(sys.argv[1], tree))
    choose = random.Random(tree).choice
    for _ in range(25):
        action, path, other = choose(ACTIONS), choose(NAMES), choose(NAMES)
        try:
            outcome = action(path, other)
        except OSError as error:
            # Where a rename has two faults, it is open which is reported.
            outcome = "error" if action is os.replace else type(error).__name__
        print(json.dumps([tree, ACTIONS.index(action), path, other, outcome, view()], sort_keys=True))
