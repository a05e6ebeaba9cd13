"""An HTTP proxy on loopback that records the requests to an object store, and makes chosen ones fail."""

import http.client
import socket
import threading
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

# What a fault may give, beside an HTTP status to answer with. With None the request passes.
DROP = "close the connection"
HANG = "say nothing until the client gives up"
LOSE_REPLY = "pass it on, and close the connection"
LAND_LATE = "close the connection, and pass it on just before its retry"
CUT_REPLY = "send half of the reply's body"
IGNORE_CONDITION = "pass it on without If-Match and If-None-Match"

_CONDITIONS = "if-match", "if-none-match"


class Request(NamedTuple):
    """One request. `key` is empty for one to the bucket, such as a listing."""

    method: str
    key: str
    query: str
    is_conditional: bool
    size: int

    @property
    def is_change(self):
        return self.method not in ("GET", "HEAD")

    @property
    def is_commit(self):
        return self.method == "PUT" and self.is_conditional and self.key.endswith("ucx_manifest.json")


class Proxy(ThreadingHTTPServer):
    """Set `fault` to a function of a `Request`."""

    request_queue_size = 128

    def __init__(self, upstream, key_id, secret):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.keys = urlsplit(upstream).netloc, (key_id, secret)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.requests, self.late = [], {}
        self.fault = lambda request: None

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def fail_once(self, is_meant, *faults):
        """The next requests of that kind get the faults, one each. Returns those that are left."""
        left = list(faults)

        def fault(request):
            with suppress(IndexError):
                return left.pop(0) if is_meant(request) else None

        self.fault = fault
        return left


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.upstream = http.client.HTTPConnection(self.server.upstream, timeout=60)
        with closing(self.upstream), suppress(ConnectionError):
            super().handle()

    def log_message(self, *_):
        pass

    def serve(self):
        size = int(self.headers.get("Content-Length", 0))
        body, url = self.rfile.read(size), urlsplit(self.path)
        is_conditional = any(name in self.headers for name in _CONDITIONS)
        request = Request(
            self.command, unquote(url.path[1:].partition("/")[2]), url.query, is_conditional, size
        )
        self.server.requests.append(request)
        fault = self.server.fault(request) if len(body) == size else DROP
        if isinstance(fault, int):
            # As S3's errors do, it quotes the request's credentials.
            text = f"<Error><Code>Injected</Code><Message>{self.headers['Authorization']}</Message></Error>"
            return self._reply(fault, [("Content-Length", str(len(text)))], text.encode())
        if fault == HANG:
            self.connection.recv(1)
        if late := self.server.late.pop(request, None):
            self.upstream.request(*late)
            self.upstream.getresponse().read()
        if fault == LAND_LATE:
            self.server.late[request], fault = (self.command, self.path, body, dict(self.headers)), DROP
        if fault not in (DROP, HANG):
            headers = self._unconditional(body) if fault == IGNORE_CONDITION else dict(self.headers)
            self.upstream.request(self.command, self.path, body, headers)
            reply = self.upstream.getresponse()
            content = reply.read()
            if reply.status >= 400:  # MinIO may have left the body unread
                self.upstream.close()
            headers = [pair for pair in reply.getheaders() if pair[0].lower() != "transfer-encoding"]
            headers += [] if reply.getheader("Content-Length") else [("Content-Length", str(len(content)))]
            if fault != LOSE_REPLY:
                self._reply(
                    reply.status, headers, content[: len(content) // 2] if fault == CUT_REPLY else content
                )
        if fault in (DROP, HANG, LOSE_REPLY, CUT_REPLY):
            self.close_connection = True
            with suppress(OSError):
                self.connection.shutdown(socket.SHUT_RDWR)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve

    def _reply(self, status, headers, content):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def _unconditional(self, body):
        """The signature covers the conditions, so the request needs a new one."""
        from botocore.auth import S3SigV4Auth
        from botocore.awsrequest import AWSRequest
        from botocore.credentials import Credentials

        dropped = (*_CONDITIONS, "authorization", "x-amz-date", "x-amz-content-sha256")
        headers = {name: value for name, value in self.headers.items() if name.lower() not in dropped}
        request = AWSRequest(self.command, self.server.endpoint + self.path, headers, body)
        S3SigV4Auth(Credentials(*self.server.keys), "s3", "us-east-1").add_auth(request)
        return dict(request.headers)
