"""Faults of an object store, and its credentials."""

import logging
import os
import traceback
from collections import Counter
from functools import partial

import paddle
import pytest

import paddle_ucx as ucx
from paddle_ucx import storage
from paddle_ucx.errors import UnavailableError
from paddle_ucx.storage import connection, object_files
from tests import processes
from tests.storage.minio import KEY_ID, SECRET
from tests.storage.proxy import CUT_REPLY, DROP, HANG, LOSE_REPLY
from tests.storage.test_every_storage import hidden_or_spare, save, version_in


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setattr(connection, "_FIRST_PAUSE", 0.002)


def everything_about(error):
    """With the errors that it hides."""
    return "".join(traceback.format_exception(error)) + (
        everything_about(error.__context__) if error.__context__ else ""
    )


@pytest.mark.parametrize(
    "fault",
    [503, LOSE_REPLY, CUT_REPLY, *(pytest.param(more, marks=pytest.mark.slow) for more in (500, 429, DROP))],
)
def test_a_save_and_a_resume_survive_a_fault_in_every_request(s3, proxy, monkeypatch, fault):
    def every_other(request):
        seen[request] += 1
        # A conditional put is retried together with the look before it.
        return fault if seen[request] % (4 if request.method == "HEAD" else 2) == 1 else None

    monkeypatch.setattr(object_files, "PART_BYTES", 5 << 20)
    seen, proxy.fault, path = Counter(), every_other, f"{s3.url}/run/checkpoint-1"
    ucx.save(path, {"w": (saved := paddle.rand([1_400_000]))})
    ucx.resume(ucx.latest(f"{s3.url}/run"), state := {"w": paddle.zeros([1_400_000])})
    assert paddle.equal_all(state["w"], saved)
    assert any("partNumber" in request.query for request in seen)
    assert not hidden_or_spare(storage.as_path(path).parent)
    # Nobody knows the id of an upload whose first reply was lost. It has no parts.
    assert len(s3.uploads()) == (fault in (LOSE_REPLY, CUT_REPLY))


def test_a_store_that_cannot_delete_in_bulk_is_cleared_too(s3, proxy):
    proxy.fault = lambda request: 501 if request.query.startswith("delete") else None
    for version in 1, 2:
        save(f"{s3.url}/last", version)
    storage.discard(storage.as_path(s3.url) / "last")
    assert not s3.keys()


def test_a_request_that_gets_no_answer_is_sent_again(s3, proxy, monkeypatch):
    monkeypatch.setenv(connection.TIMEOUT_VARIABLE, "2")
    left = proxy.fail_once(lambda request: True, HANG)
    assert ucx.latest(f"{s3.url}/run") is None
    assert not left


@pytest.mark.parametrize("fault", [503, 403])
def test_a_failure_at_any_request_of_latest_is_no_reason_to_go_back(s3, proxy, monkeypatch, fault):
    for step in 1, 2:
        save(f"{s3.url}/run/checkpoint-{step}", step)
    proxy.requests.clear()
    ucx.latest(f"{s3.url}/run")
    monkeypatch.setenv(connection.TIMEOUT_VARIABLE, "0.01")
    monkeypatch.setattr(
        storage.storage_for(storage.as_path(s3.url)).connection, "_forget_settings", lambda: None
    )
    errors = []
    for failing in set(proxy.requests):
        proxy.fault = lambda request, failing=failing: fault if request == failing else None
        try:
            assert ucx.latest(f"{s3.url}/run").endswith("checkpoint-2")
        except UnavailableError as error:
            errors.append(error)
    assert len(errors) > 5
    assert all(str(fault) in str(error) and KEY_ID not in everything_about(error) for error in errors)


def test_an_outage_is_waited_for_once(s3, proxy, monkeypatch):
    def begin_outage(request):
        if request.key.endswith(".safetensors"):
            monkeypatch.setenv(connection.TIMEOUT_VARIABLE, "1")
            proxy.fault = lambda request: 503
            proxy.requests.clear()

    pauses, sleep, proxy.fault = [], connection.time.sleep, begin_outage
    monkeypatch.setattr(connection.time, "sleep", lambda seconds: sleep(pauses.append(seconds) or seconds))
    with pytest.raises(UnavailableError, match="503"):
        save(f"{s3.url}/last", 1)
    assert sum(pauses) <= 1
    assert max(pauses) > 4 * pauses[0]


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({}, "bucket does not exist"),
        ({"AWS_SECRET_ACCESS_KEY": "hush-hush"}, "refuses .403"),
        ({"AWS_SESSION_TOKEN": "hush-hush"}, "refuses"),
        ({"AWS_ENDPOINT_URL": "http://127.0.0.1:{closed}"}, "connection to the store failed"),
        ({"AWS_ENDPOINT_URL": "http://user:hush@127.0.0.1:{closed}"}, "endpoint"),
        ({"AWS_ACCESS_KEY_ID": "hush\nhush"}, "unusable"),
        ({"AWS_ENDPOINT_URL": "http://127.0.0.1:hush"}, "endpoint"),
        ({"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": "", "BOTO_CONFIG": os.devnull}, "no credentials"),
        ({"AWS_PROFILE": "absent"}, "ProfileNotFound"),
    ],
)
def test_what_keeps_us_out_is_an_error_that_shows_no_credentials(s3, monkeypatch, caplog, variables, cause):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setenv(connection.TIMEOUT_VARIABLE, "20" if "AWS_ENDPOINT_URL" not in variables else "0.1")
    for name, value in variables.items():
        monkeypatch.setenv(name, value.format(closed=processes.free_port()))
    url = f"{s3.url}{'' if variables else '-absent'}/run"
    for call in ucx.latest, partial(save, version=1):
        with pytest.raises(UnavailableError, match=cause) as caught:
            call(url)
        assert caught.value.subject.startswith(s3.url)
        assert not any(
            secret in everything_about(caught.value) + caplog.text for secret in (KEY_ID, SECRET, "hush")
        )


def test_credentials_that_are_set_right_after_a_refusal_are_used(s3, monkeypatch):
    with monkeypatch.context() as wrong, pytest.raises(UnavailableError):  # noqa: PT012
        wrong.setenv("AWS_SECRET_ACCESS_KEY", "another-secret")
        ucx.latest(s3.url)
    save(f"{s3.url}/last", 1)
    assert not any(secret.encode() in s3.read(key) for key in s3.keys() for secret in (KEY_ID, SECRET))


@pytest.mark.parametrize("source", ["keys", "process"])
def test_a_profile_gives_the_credentials(s3, monkeypatch, tmp_path, source):
    keys = f'"AccessKeyId": "{KEY_ID}", "SecretAccessKey": "{SECRET}"'
    (tmp_path / "keys").write_text(f'{{"Version": 1, {keys}, "Expiration": "2999-01-01T00:00:00Z"}}')
    lines = {
        "keys": f"aws_access_key_id = {KEY_ID}\naws_secret_access_key = {SECRET}",
        "process": f"credential_process = cat {tmp_path / 'keys'}",
    }
    (tmp_path / "config").write_text(f"[profile job]\nendpoint_url = {s3.endpoint}\n{lines[source]}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "job")
    for name in "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY":
        monkeypatch.delenv(name)
    save(f"{s3.url}/last", 1)
    assert version_in(f"{s3.url}/last") == 1


def test_a_profile_gives_the_endpoint_and_bos_needs_one(s3, monkeypatch, tmp_path):
    from paddle_ucx.storage.store_settings import Settings

    with monkeypatch.context() as unset:  # no request is made meanwhile
        unset.delenv("AWS_ENDPOINT_URL")
        with pytest.raises(OSError, match="no endpoint is set for BOS"):
            Settings("bos", s3.name).client({}, {})
        (tmp_path / "config").write_text(f"[default]\nendpoint_url = {s3.endpoint}\n")
        unset.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
        assert Settings("bos", s3.name).client({}, {}).config["endpoint"] == s3.endpoint
    save(f"bos://{s3.name}/run/checkpoint-1", 1)
    assert ucx.latest(f"bos://{s3.name}/run") == f"bos://{s3.name}/run/checkpoint-1"


@pytest.mark.parametrize("scheme", ["gs", "az"])
def test_the_other_services_are_reached_by_their_own_variables(s3, proxy, scheme):
    proxy.fault = lambda request: 403
    with pytest.raises(UnavailableError, match=r"refuses .403"):
        ucx.latest(f"{scheme}://{s3.name}/run")
    assert proxy.requests
