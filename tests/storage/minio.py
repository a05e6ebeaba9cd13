"""A pytest plugin with a real MinIO on loopback, and a bucket for each test."""

import hashlib
import json
import os
import time
import urllib.request
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path

import pytest

from tests import processes
from tests.storage.proxy import Proxy

PROGRAM = processes.ROOT / ".venv/minio/bin/minio"
KEY_ID, SECRET = "test-key-id", "test-secret-key"
# Where a job's ranks find the server of the pytest that has started them.
_PORT_VARIABLE = "TEST_MINIO_PORT"
_SERVER = pytest.StashKey[ExitStack]()


def environment(endpoint):
    """With these, no client looks at the user's files or asks another host."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_REGION": "us-east-1",
        "AWS_ACCESS_KEY_ID": KEY_ID,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AZURE_STORAGE_ENDPOINT": endpoint,
        "AZURE_STORAGE_ACCOUNT_NAME": "account",
        "AZURE_STORAGE_ACCOUNT_KEY": "dGVzdC1rZXk=",
        "AZURE_ALLOW_HTTP": "true",
        "GOOGLE_SERVICE_ACCOUNT_KEY": json.dumps(
            dict.fromkeys(["client_email", "private_key", "private_key_id"], "")
            | {"gcs_base_url": endpoint, "disable_oauth": True}
        ),
        "GOOGLE_ALLOW_HTTP": "true",
        "no_proxy": _bypassed(),
        "NO_PROXY": _bypassed(),
    }


def use(endpoint):
    """In place of the user's own settings."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "AZURE_", "GOOGLE_"))]:
        del os.environ[name]
    os.environ.update(environment(endpoint))


def _bypassed():
    return ",".join(filter(None, [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), "127.0.0.1"]))


@contextmanager
def server(folder, port=None):
    """Gives its endpoint."""
    if not PROGRAM.exists():
        raise RuntimeError(f"MinIO is not installed. Run `make {PROGRAM.relative_to(processes.ROOT)}`.")
    address, log = f"127.0.0.1:{port or processes.free_port()}", Path(folder, "minio.log")
    settings = {"MINIO_ROOT_USER": KEY_ID, "MINIO_ROOT_PASSWORD": SECRET}
    settings |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
    command = [PROGRAM, "server", "--quiet", "--address", address, "--certs-dir", Path(folder, "certs")]
    # The server must not outlive a pytest that is killed.
    with processes.running(
        ["setpriv", "--pdeathsig", "KILL", *command, Path(folder, "data")], log, settings
    ) as process:
        deadline = time.monotonic() + 120
        while not _is_ready(address):
            assert process.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.05)
        yield f"http://{address}"


def _is_ready(address):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with suppress(OSError), opener.open(f"http://{address}/minio/health/cluster", timeout=5):
        return True
    return False


class Bucket:
    """A bucket as another client sees it. `url` is text, such as s3://name."""

    def __init__(self, endpoint, name):
        self.endpoint, self.name, self.url = endpoint, name, f"s3://{name}"
        with suppress(
            self.client.exceptions.BucketAlreadyOwnedByYou, self.client.exceptions.BucketAlreadyExists
        ):
            self.client.create_bucket(Bucket=name)

    @cached_property
    def client(self):
        return _client(self.endpoint)

    def keys(self, prefix=""):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.name, Prefix=prefix)
        return [entry["Key"] for page in pages for entry in page.get("Contents", ())]

    def uploads(self):
        """The keys of incomplete multipart uploads."""
        # Without a prefix MinIO lists those of all buckets, and with one it takes it for a whole key.
        listed = partial(self.client.list_multipart_uploads, Bucket=self.name)
        keys = {upload["Key"] for upload in listed().get("Uploads", ())}
        return [upload["Key"] for key in sorted(keys) for upload in listed(Prefix=key).get("Uploads", ())]

    def read(self, key):
        return self.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def write(self, key, content):
        self.client.put_object(Bucket=self.name, Key=key, Body=content)

    def delete(self, key):
        self.client.delete_object(Bucket=self.name, Key=key)

    def files_prefix(self, checkpoint):
        """The prefix of the committed files of the checkpoint with that key."""
        return (
            f"{checkpoint}/{json.loads(self.read(f'{checkpoint}/ucx_manifest.json'))['state']['directory']}"
        )


_clients = {}


def _client(endpoint):
    import botocore.session

    if endpoint not in _clients:
        _clients[endpoint] = botocore.session.Session().create_client(
            "s3", "us-east-1", endpoint_url=endpoint, aws_access_key_id=KEY_ID, aws_secret_access_key=SECRET
        )
    return _clients[endpoint]


def pytest_configure(config):
    """Every test gets the environment, so that not even a mistaken URL leads to another host."""
    if _PORT_VARIABLE not in os.environ:
        os.environ[_PORT_VARIABLE] = str(processes.free_port())
        config.stash[_SERVER] = stack = ExitStack()
        config.add_cleanup(stack.close)
        use(_endpoint())


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Not in a fixture, which for a test on several ranks would run in the ranks."""
    if "s3" in item.fixturenames:
        _start_once(item.config)
    return (yield)


@pytest.fixture
def s3(tmp_path, pytestconfig):
    """An empty `Bucket`, the same on all ranks."""
    _start_once(pytestconfig)
    return Bucket(_endpoint(), "b" + hashlib.sha256(bytes(tmp_path)).hexdigest()[:12])


@pytest.fixture
def proxy(s3, monkeypatch):
    """A `Proxy` through which this process, and those that it starts, reach the bucket."""
    with Proxy(s3.endpoint, KEY_ID, SECRET) as proxy:
        for name, value in environment(proxy.endpoint).items():
            monkeypatch.setenv(name, value)
        yield proxy


def _start_once(config):
    if stack := config.stash.get(_SERVER, None):
        del config.stash[_SERVER]
        stack.enter_context(server(config._tmp_path_factory.mktemp("minio"), int(os.environ[_PORT_VARIABLE])))


def _endpoint():
    return f"http://127.0.0.1:{os.environ[_PORT_VARIABLE]}"
