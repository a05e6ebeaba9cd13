import tempfile

import pytest


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """The current folder. The logs go beside it."""
    (folder := tmp_path / "project").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    return folder
