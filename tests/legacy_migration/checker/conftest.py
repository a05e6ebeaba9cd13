import io
import json
import subprocess
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple
from unittest import mock

import pytest

from legacy_migration.checker import check
from legacy_migration.cli import main
from tests.legacy_migration.checker.marks import tidy


class Result(NamedTuple):
    """The outcome of one command."""

    status: int
    out: str
    err: str


class Repo:
    """The current folder, with the command run in this process."""

    def __init__(self, folder):
        self.folder = folder

    def write(self, files):
        for name, content in files.items():
            (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content if isinstance(content, bytes) else tidy(content).encode())
        return self

    def read(self, name):
        return (self.folder / name).read_bytes().decode()

    def contents(self):
        return {path: path.read_bytes() for path in self.folder.rglob("*") if path.is_file()}

    def git(self, *arguments):
        identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
        subprocess.run(["git", *identity, *arguments], check=True, capture_output=True, timeout=60)

    def run(self, *arguments):
        out, err = io.TextIOWrapper(io.BytesIO(), "utf-8", newline=""), io.StringIO()
        with redirect_stdout(out), redirect_stderr(err):
            status = main(arguments)
        return Result(status, out.buffer.getvalue().decode(errors="replace"), err.getvalue())

    def findings(self, *arguments):
        return json.loads(self.run("check", "--format", "json", *arguments).out)["findings"]

    def findings_without_prefilter(self):
        with mock.patch.object(check, "matches_prefilter", return_value=True):
            return self.findings()

    def locations(self, *arguments):
        return [
            f"{finding['path']}:{finding['line']} {finding['rule']}" for finding in self.findings(*arguments)
        ]

    def fix(self, *arguments):
        """Also asserts that it repairs just what was marked, and that a second run changes nothing."""
        unfixable = [finding for finding in self.findings(*arguments) if not finding["fixable"]]
        done, once = self.run("fix", *arguments), self.contents()
        left = self.findings(*arguments)
        assert not any(finding["fixable"] for finding in left)
        assert len(left) <= len(unfixable)
        self.run("fix", *arguments)
        assert self.contents() == once
        return done


@pytest.fixture
def repo(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Repo(tmp_path)
