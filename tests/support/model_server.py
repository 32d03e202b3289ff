"""A loopback server that implements OpenAI's chat completions API.

    with ModelServer(lambda request: {"findings": []}) as server:
        mast_ci("judge", ..., "--model", "any", "--base-url", server.url)

The answer is a value, or a function of the `ChatRequest`. A dict is sent as the message's JSON, a string as
the message's text, and a `RawResponse` as the whole HTTP response.
"""

import json
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

NO_FINDINGS = {"findings": []}


@dataclass
class ChatRequest:
    body: dict
    headers: dict = field(default_factory=dict)
    number: int = 1
    """The 1-based arrival index."""

    @property
    def text(self):
        """The content of all messages."""
        return "\n".join(str(message.get("content") or "") for message in self.body["messages"])

    @property
    def user_prompt(self):
        """The last message, which contains the trace."""
        return self.body["messages"][-1]["content"]

    @property
    def tokens(self):
        return len(self.text) // 4


@dataclass
class RawResponse:
    body: object
    status: int = 200
    headers: dict = field(default_factory=dict)


def make_error_response(status, message="refused", headers=None, **fields):
    return RawResponse({"error": {"message": message, **fields}}, status, headers or {})


def make_completion(request, content, finish_reason="stop", prompt_tokens=None):
    text = content if isinstance(content, str) else json.dumps(content)
    message = {"role": "assistant", "content": text}
    usage = {"prompt_tokens": prompt_tokens or request.tokens, "completion_tokens": len(text) // 4 + 1}
    return RawResponse(
        {
            "id": f"chatcmpl-{request.number}",
            "object": "chat.completion",
            "created": 0,
            "model": request.body.get("model"),
            "choices": [{"index": 0, "message": message, "finish_reason": finish_reason}],
            "usage": usage | {"total_tokens": sum(usage.values())},
        }
    )


def make_finding(mode, quote, step=1, reason="The trace shows it."):
    return {"step": step, "quote": quote, "reason": reason, "mode": mode}


def respond_in_sequence(*answers):
    """Return a handler that sends each of `answers` once, and then repeats the last."""
    return lambda request: build_response(answers[min(request.number, len(answers)) - 1], request)


def build_response(answer, request):
    answer = answer(request) if callable(answer) else answer
    return answer if isinstance(answer, RawResponse) else make_completion(request, answer)


def process_batch(requests_file, responses_file, answer=NO_FINDINGS):
    """Write a response to `responses_file` for each line of `requests_file`, and return the count."""
    lines = [json.loads(line) for line in requests_file.read_text().splitlines()]
    with responses_file.open("w") as responses:
        for number, line in enumerate(lines, 1):
            raw_response = build_response(answer, ChatRequest(line["body"], number=number))
            response = {"status_code": raw_response.status, "body": raw_response.body}
            print(
                json.dumps({"custom_id": line["custom_id"], "response": response, "error": None}),
                file=responses,
            )
    return len(lines)


class QuietHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass


class LoopbackServer(ThreadingHTTPServer):
    """Serves on a free port, within a `with` block."""

    request_queue_size = 256

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.requests = []
        self._lock = threading.Lock()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()


class _CompletionHandler(QuietHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path.partition("?")[0].endswith("/chat/completions"):
            self.server.paths.append(self.path)
            raw_response = self.server.handle_completion(
                body, {name.lower(): value for name, value in self.headers.items()}
            )
        else:
            raw_response = make_error_response(404, "no such path")
        is_text = isinstance(raw_response.body, str)
        payload = (raw_response.body if is_text else json.dumps(raw_response.body)).encode()
        headers = {"Content-Type": "text/html" if is_text else "application/json", **raw_response.headers}
        with suppress(ConnectionError):
            self.send_response(raw_response.status)
            for name, value in (headers | {"Content-Length": len(payload)}).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(payload)


class ModelServer(LoopbackServer):
    def __init__(self, answer=NO_FINDINGS, *, latency=0.0, context=None):
        super().__init__(_CompletionHandler)
        self.answer = answer
        self.latency = latency
        self.context_tokens = context
        """A longer prompt gets OpenAI's `context_length_exceeded` error."""
        self.paths = []
        self.max_concurrency = 0
        self._active_requests = 0

    def handle_completion(self, body, headers):
        with self._lock:
            request = ChatRequest(body, headers, len(self.requests) + 1)
            self.requests.append(request)
            self._active_requests += 1
            self.max_concurrency = max(self.max_concurrency, self._active_requests)
        try:
            time.sleep(self.latency)
            if self.context_tokens and request.tokens > self.context_tokens:
                message = f"This model's maximum context length is {self.context_tokens} tokens."
                return make_error_response(400, message, code="context_length_exceeded")
            return build_response(self.answer, request)
        finally:
            with self._lock:
                self._active_requests -= 1
