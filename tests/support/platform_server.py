"""The base of the fake GitHub and GitLab servers: routing, pagination, logging and fault injection."""

import json
import re
import threading
from dataclasses import dataclass, field
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlencode, urlsplit


@dataclass
class RecordedRequest:
    method: str
    path: str
    query: dict
    headers: Message
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


@dataclass
class ServerResponse:
    status: int = 200
    body: object = None
    headers: dict = field(default_factory=dict)


def build_error_response(status, message, headers=None):
    return ServerResponse(status, {"message": message}, headers or {})


@dataclass
class _InjectedFault:
    pattern: str
    response: ServerResponse
    remaining_count: int
    takes_effect: bool


class PlatformServer:
    routes = ()
    """Pairs of a `METHOD /path` pattern and the name of its handler method."""

    def __init__(self, prefix=""):
        self.requests = []
        self._prefix = prefix
        self._faults = []
        self._lock = threading.Lock()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.platform = self
        self.origin = f"http://127.0.0.1:{self._server.server_port}"
        self.url = self.origin + prefix
        self.public_url = self.origin
        """The origin used in pagination links."""

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def inject_fault(self, pattern, response, times=1000, takes_effect=False):
        """Return `response` for the next `times` requests that match the `METHOD /path` `pattern`.

        With `takes_effect`, the request is still processed.
        """
        self._faults.append(_InjectedFault(pattern, response, times, takes_effect))

    def find_requests(self, pattern):
        return [
            request for request in self.requests if re.search(pattern, f"{request.method} {request.path}")
        ]

    def check_authorization(self, request):
        """Return an error response if the token does not permit `request`, else None."""
        raise NotImplementedError

    def paginate_items(self, request, items, items_key=None):
        page_size, page_number = (
            min(int(request.query.get("per_page", 30)), 100),
            int(request.query.get("page", 1)),
        )
        page_items = items[(page_number - 1) * page_size : page_number * page_size]
        next_url = f"{self.public_url}{request.path}?{urlencode(request.query | {'page': page_number + 1})}"
        links = {"Link": f'<{next_url}>; rel="next"'} if page_number * page_size < len(items) else {}
        return ServerResponse(
            200, {"total_count": len(items), items_key: page_items} if items_key else page_items, links
        )

    def handle_request(self, request):
        with self._lock:
            self.requests.append(request)
            for fault in self._faults:
                if fault.remaining_count and re.search(fault.pattern, f"{request.method} {request.path}"):
                    fault.remaining_count -= 1
                    if fault.takes_effect:
                        self._route_request(request)
                    return fault.response
            return self._route_request(request)

    def _route_request(self, request):
        for pattern, name in self.routes:
            method, path = pattern.split()
            match = re.fullmatch(path.replace("API", self._prefix), request.path)
            if match and method == request.method:
                return self.check_authorization(request) or getattr(self, name)(request, *match.groups())
        return build_error_response(404, "Not Found")


class _Handler(BaseHTTPRequestHandler):
    def _serve_request(self):
        url = urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = RecordedRequest(self.command, url.path, dict(parse_qsl(url.query)), self.headers, body)
        response = self.server.platform.handle_request(request)
        data = response.body if isinstance(response.body, bytes) else json.dumps(response.body).encode()
        self.send_response(response.status)
        for name, value in {"Content-Length": len(data), **response.headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST = do_PATCH = do_PUT = _serve_request

    def log_message(self, *_):
        pass
