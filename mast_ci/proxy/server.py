"""The loopback server of a job. Each run gets a secret URL path that is valid until the run ends."""

import asyncio
import logging
import secrets
import ssl
import tempfile
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import certifi
from aiohttp import ClientSession, web
lazy import trustme

from mast_ci.files import MIB, compute_fingerprint, write_atomically
from mast_ci.proxy.http_client import create_client_session

_CA_BUNDLE_VARIABLES = ("AWS_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS")

LOOPBACK_HOST = "127.0.0.1"
MAX_BODY_BYTES = 64 * MIB
"""The limit on one decompressed request or response body."""
MAX_RUN_BYTES = 512 * MIB
"""The limit on the total size of one run's request and response bodies."""

type RequestHandler = Callable[[web.BaseRequest, str], Awaitable[web.StreamResponse]]
"""Takes the request, and the path and query that follow the run's secret prefix."""


class LoopbackTls:
    """A TLS certificate for the capture server, since boto3 sends a Bedrock API key only over HTTPS.

    The certificate authority signs only this certificate, and its private key is then discarded.
    """

    def __init__(self, host: str) -> None:
        authority = trustme.CA()
        self.context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        authority.issue_cert(host).configure_cert(self.context)
        self._certificate = authority.cert_pem.bytes().decode()
        self._directory = tempfile.TemporaryDirectory(prefix="mast-")

    def close(self) -> None:
        self._directory.cleanup()

    def get_trust_variables(self, environment: Mapping[str, str], directory: Path) -> dict[str, str]:
        """Return variables that add the certificate to the CA bundles of an agent in `directory`."""
        bundle_paths = {name: environment.get(name) for name in _CA_BUNDLE_VARIABLES}
        bundle_paths["AWS_CA_BUNDLE"] = bundle_paths["AWS_CA_BUNDLE"] or bundle_paths["REQUESTS_CA_BUNDLE"]
        return {
            name: self._write_bundle(directory / (path or certifi.where()))
            for name, path in bundle_paths.items()
        }

    def _write_bundle(self, original_bundle: Path) -> str:
        file = Path(self._directory.name, f"{compute_fingerprint(str(original_bundle))}.pem")
        if not file.exists():
            trusted = ""
            with suppress(OSError):
                trusted = original_bundle.read_text(errors="ignore")
            write_atomically(file, f"{trusted}\n{self._certificate}")
        return str(file)


class SizeLimitError(Exception):
    pass


class SizeLimiter:
    """Limits the total size of the bodies that one run keeps in memory."""

    def __init__(self) -> None:
        self.error_message: str | None = None
        self._used_bytes = 0

    def count_chunk(self, chunk: bytes, body_size: int) -> None:
        self._used_bytes += len(chunk)
        if body_size + len(chunk) > MAX_BODY_BYTES:
            self.error_message = (
                f"A body is larger than the limit of {MAX_BODY_BYTES // MIB} MiB for capture."
            )
        elif self._used_bytes > MAX_RUN_BYTES:
            self.error_message = (
                f"The run's traffic is larger than the limit of {MAX_RUN_BYTES // MIB} MiB for capture."
            )
        if self.error_message:
            raise SizeLimitError(self.error_message)

    async def read_body(self, request: web.BaseRequest) -> bytes:
        body = bytearray()
        async for chunk in request.content.iter_any():
            self.count_chunk(chunk, len(body))
            body += chunk
        return bytes(body)


@dataclass
class _RunEndpoint:
    handler: RequestHandler
    active_tasks: set[asyncio.Task[Any]] = field(default_factory=set)


class CaptureServer:
    """Runs all handlers on one event loop thread. Its public methods are called from other threads."""

    client: ClientSession

    def __init__(self) -> None:
        self._runs: dict[str, _RunEndpoint] = {}
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._listener = self.run_coroutine(self._start_server())

    @contextmanager
    def serve_run(self, handler: RequestHandler) -> Iterator[str]:
        """Yield a URL that routes to `handler`. On exit, cancel its pending calls and invalidate the URL."""
        secret = secrets.token_hex(16)
        self._runs[secret] = _RunEndpoint(handler)
        try:
            yield f"http://{LOOPBACK_HOST}:{self._listener.addresses[0][1]}/{secret}"
        finally:
            self.run_coroutine(self._remove_run(secret))

    def get_https_url(self, url: str, context: ssl.SSLContext) -> str:
        """Return the HTTPS form of a run's `url`. The first call opens the port and is not thread-safe."""
        if len(self._listener.addresses) == 1:
            self.run_coroutine(self._add_site(self._listener, context))
        return f"https://{LOOPBACK_HOST}:{self._listener.addresses[1][1]}/{url.rpartition('/')[2]}"

    def close(self) -> None:
        self.run_coroutine(self._stop_server())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def run_coroutine[T](self, coroutine: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _start_server(self) -> web.ServerRunner:
        # aiohttp's log of a bad request can contain its headers, so logging is disabled.
        silent_logger = logging.Logger(__name__, logging.CRITICAL)
        server = web.Server(
            self._route_request, handler_cancellation=True, access_log=None, logger=silent_logger
        )
        listener = web.ServerRunner(server, shutdown_timeout=1)
        await listener.setup()
        await self._add_site(listener, None)
        self.client = create_client_session(cookies=False)
        return listener

    async def _add_site(self, listener: web.ServerRunner, context: ssl.SSLContext | None) -> None:
        await web.TCPSite(listener, LOOPBACK_HOST, 0, ssl_context=context, backlog=1024).start()

    async def _stop_server(self) -> None:
        await self._listener.cleanup()
        await self.client.close()

    async def _remove_run(self, secret: str) -> None:
        tasks = list(self._runs.pop(secret).active_tasks)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _route_request(self, request: web.BaseRequest) -> web.StreamResponse:
        secret, _, path = request.raw_path.removeprefix("/").partition("/")
        run = self._runs.get(secret)
        if not run or ".." in request.path.split("/"):
            return web.Response(status=404, text="No active run has this URL.")
        task = asyncio.ensure_future(run.handler(request, path))
        run.active_tasks.add(task)
        try:
            return await task
        except SizeLimitError as error:
            return web.Response(status=413, text=str(error))
        except web.RequestPayloadError:
            return web.Response(status=400, text="The request body cannot be decompressed.")
        finally:
            run.active_tasks.discard(task)
