"""The old releases on which the checker is measured. They are downloaded, and never kept."""

import json
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

RELEASES = (
    "paddlenlp==2.7.2",
    "paddleslim==2.6.0",
    "paddleslim==2.4.1",
    "paddledet==2.6.0",
    "paddlehub==2.4.0",
)


def unpack(release, folder):
    with tempfile.TemporaryDirectory() as download:
        options = "--quiet", "--no-deps", "--only-binary", ":all:", "--dest", download
        subprocess.run([sys.executable, "-m", "pip", "download", *options, release], check=True)
        with zipfile.ZipFile(next(Path(download).glob("*.whl"))) as wheel:
            wheel.extractall(folder)
    return folder


def findings_in(output):
    return json.loads(output)["findings"]
