"""Requests to a bucket: their timeouts, their retries, and errors that hold no credentials."""

import errno
import logging
import math
import os
import random
import re
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, Literal

from botocore import exceptions as botocore_errors
from obstore import exceptions

from paddle_ucx.storage.failures import Result, StoreError
from paddle_ucx.storage.store_settings import Client, Settings

TIMEOUT_VARIABLE = "PADDLE_UCX_STORE_TIMEOUT"
# obstore retries a multipart upload's parts, since a failed part ends the upload. All else is retried here.
Purpose = Literal["request", "bulk", "multipart"]

_DEFAULT_SECONDS = 120.0
_FIRST_PAUSE, _LONGEST_PAUSE, _WARN_AFTER = 0.05, 8.0, 5.0
_STATUS = re.compile(r"(?:status |\()code: (\d{3})")
_CODE = re.compile(r"<Code>([A-Za-z.]{1,60})</Code>")
_NO_BUCKET = "NoSuchBucket", "ContainerNotFound"
_TRANSIENT_CODES = "RequestTimeout", "SlowDown", "InternalError", "OperationAborted"
_TRY_AGAIN = f"Check the store and its endpoint, then try again. {TIMEOUT_VARIABLE} sets how long to wait"
_log = logging.getLogger("paddle_ucx")

# obstore's threads start with its first request, and a fork leaves them behind.
_runtime_pid: int | None = None


class Connection:
    """The clients of one bucket. After a failure it reads the environment again."""

    def __init__(self, scheme: str, bucket: str) -> None:
        self._scheme, self._bucket = scheme, bucket
        self._lock = threading.Lock()
        self._settings = Settings(scheme, bucket)
        self._clients: dict[str, Any] = {}
        self._gave_up_at = -math.inf

    def request(self, path: Path, send: Callable[[Client], Result], purpose: Purpose = "request") -> Result:
        """Raises FileNotFoundError for an object that is absent, and otherwise StoreError."""
        return self.retried(path, lambda: send(self.client(purpose)))

    def retried(self, path: Path, attempt: Callable[[], Result]) -> Result:
        _require_runtime(path)  # outside the handler: in a fork, even dropping a client can hang
        seconds, started, pause, has_warned = _timeout(), time.monotonic(), _FIRST_PAUSE, False
        while True:
            try:
                return self.once(path, attempt)
            except StoreError as error:
                now = time.monotonic()
                # The requests that clean up after an outage do not each wait as long again.
                is_over = now - started >= seconds or now - self._gave_up_at < seconds / 4
                if error.is_transient and now - started >= seconds:
                    self._gave_up_at = now
                if is_over or not error.is_transient:
                    if error.status in (None, 301, 400, 401, 403, 404):
                        self._forget_settings()
                    raise
                if now - started > _WARN_AFTER and not has_warned:
                    _log.warning("%s: %s. Trying again for up to %g s.", path, error.cause, seconds)
                    has_warned = True
            # Not from the global generator, which is the job's.
            time.sleep(min(pause * random.SystemRandom().uniform(0.5, 1.5), started + seconds - now))
            pause = min(2 * pause, _LONGEST_PAUSE)

    def once(self, path: Path, attempt: Callable[[], Result]) -> Result:
        _require_runtime(path)
        try:
            result = _interruptibly(attempt)
        except StoreError as error:
            failure: OSError = error
        except (exceptions.BaseError, OSError, ValueError, botocore_errors.BotoCoreError) as error:
            failure = _explained(error)
        except botocore_errors.ClientError as error:
            reply = error.response
            failure = _of_reply(reply["ResponseMetadata"]["HTTPStatusCode"], reply["Error"].get("Code", ""))
        except BaseException as error:
            if type(error).__name__ != "PanicException":  # as for a key that ends with a newline
                raise
            failure = _unusable("obstore cannot make a request of them")
        else:
            self._gave_up_at = -math.inf
            return result
        failure.filename = str(path)
        raise failure  # outside the handler, so that the library's error is not even its context

    def client(self, purpose: Purpose) -> Client:
        seconds = _timeout()
        # The wait for a reply includes the sending of the request's body.
        silence = timedelta(seconds=seconds * (0.25 if purpose == "request" else 0.75))
        options = {"read_timeout": silence, "timeout": timedelta(seconds=10 * seconds)}
        retries = {
            "max_retries": 1000 if purpose == "multipart" else 0,
            "retry_timeout": timedelta(seconds=seconds),
            "backoff": {"max_backoff": timedelta(seconds=min(_LONGEST_PAUSE, seconds / 4))},
        }
        client: Client = self._made_once(
            purpose, lambda: self._settings.client(options, retries, purpose == "bulk")
        )
        return client

    def botocore_client(self) -> Any:
        return self._made_once("botocore", lambda: self._settings.botocore_client(_timeout() / 4))

    def _forget_settings(self) -> None:
        self._settings, self._clients = Settings(self._scheme, self._bucket), {}

    def _made_once(self, name: str, make: Callable[[], Any]) -> Any:
        with self._lock:
            if name not in (clients := self._clients):
                clients[name] = make()
            return clients[name]


def _timeout() -> float:
    setting = os.environ.get(TIMEOUT_VARIABLE) or str(_DEFAULT_SECONDS)
    if not re.fullmatch(r"[0-9]{1,6}(\.[0-9]*)?", setting) or not float(setting):
        raise StoreError(f"{TIMEOUT_VARIABLE} is {setting!r}", "Give a number of seconds above 0")
    return float(setting)


def _require_runtime(path: Path) -> None:
    global _runtime_pid
    if _runtime_pid not in (None, os.getpid()):
        failure = StoreError(
            "this process was forked after its parent had used a URL, and obstore would hang in it",
            "Use the URL in the parent, or start this process with multiprocessing's 'spawn'",
        )
        failure.filename = str(path)
        raise failure
    _runtime_pid = os.getpid()


def _interruptibly(call: Callable[[], Result]) -> Result:
    """No signal handler runs while the main thread waits in obstore, so another thread waits there."""
    if threading.current_thread() is not threading.main_thread():
        return call()
    outcomes: SimpleQueue[list[Result] | BaseException] = SimpleQueue()

    def run() -> None:
        try:
            outcomes.put([call()])
        except BaseException as error:
            outcomes.put(error)

    threading.Thread(target=run, name="ucx-request", daemon=True).start()
    while True:
        # A signal that another thread has taken does not wake this one.
        with suppress(Empty):
            outcome = outcomes.get(timeout=0.1)
            break
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome[0]


def _explained(error: Exception) -> OSError:
    """The libraries' messages may quote a signed URL, a key's id or a token, so none is passed on."""
    text = str(error)
    if status := _STATUS.search(text):
        code = _CODE.search(text)
        return _of_reply(int(status[1]), code[1] if code else "")
    if "redirect" in text.partition("\n")[0].rpartition(" - ")[2].lower():
        return _of_reply(301, "")
    if "InvalidCertificate" in text or "certificate verify failed" in text:
        return StoreError(
            "the store's certificate is not trusted", "Name its issuer's in AWS_CA_BUNDLE or SSL_CERT_FILE"
        )
    if "BadSegment" in text or "EmptySegment" in text:
        return StoreError(
            "a key there has a control character or an empty segment, which obstore cannot list",
            "Rename or delete that object",
        )
    if "BadScheme" in text:
        return StoreError(
            "the store's endpoint has no TLS", "Set AZURE_ALLOW_HTTP or GOOGLE_ALLOW_HTTP to true"
        )
    is_network = isinstance(error, botocore_errors.HTTPClientError | botocore_errors.ConnectionError)
    if is_network or re.search("HttpError|HTTP error|Error performing|[Ii]nvalid.*[Rr]esponse", text):
        cause = "timed out" if re.search("TimedOut|Timeout|timed out", text) else "failed"
        return StoreError(f"the connection to the store {cause}", _TRY_AGAIN, is_transient=True)
    kind = re.search(r"source: ([A-Z][A-Za-z]+)", text)
    return _unusable(kind[1] if kind else type(error).__name__)


def _unusable(reason: str) -> StoreError:
    return StoreError(
        f"the store's settings or credentials are unusable ({reason})",
        "Check the variables and files that docs/storage.md lists",
    )


def _of_reply(status: int, code: str) -> OSError:
    reply = f"{status} {code}".strip()
    if code in _NO_BUCKET:
        return StoreError("its bucket does not exist", "Check its name and the endpoint, or make it", status)
    if status == 404:
        return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
    if status == 301 or code in ("AuthorizationHeaderMalformed", "PermanentRedirect"):
        return StoreError("its bucket is in another region", "Set AWS_REGION to that region", status)
    if (status >= 500 and status not in (501, 507)) or status in (408, 429) or code in _TRANSIENT_CODES:
        return StoreError(f"the store answers {reply}", _TRY_AGAIN, status, is_transient=True)
    remedy = "Check the credentials, and that they may list, read, write and delete there"
    return StoreError(
        f"the store refuses ({reply})", "Free some space in it" if status == 507 else remedy, status
    )
