"""A structured completion request, and the errors that it can raise."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

type JsonObject = dict[str, Any]

BYTES_PER_TOKEN = 4
"""An average for English prose. Data and code have fewer bytes per token."""


def count_bytes(text: str) -> int:
    """Return the UTF-8 size of `text`, which predicts tokens better than its length outside English."""
    return len(text.encode(errors="replace"))


@dataclass(frozen=True)
class CompletionRequest[T]:
    """A prompt, the JSON Schema of its response, and the function that parses the response."""

    system_prompt: str
    """Constant for all requests of one kind, so that providers can cache it."""
    user_prompt: str
    schema: JsonObject
    """The response schema, in the strict subset of JSON Schema."""
    parse_response: Callable[[JsonObject], T]
    """Raises ValueError for an invalid response."""
    max_output_tokens: int = 16_000
    vote_number: int = 1
    """Votes 3 and later repeat the prompt of vote 2, with independent sampling and their own cache keys."""
    schema_name: str = "review"

    model: str | None = None
    """Overrides the client's model, on the same server."""
    retry_prompt: str = (
        "An earlier reply could not be used. Answer briefly, with one whole JSON object as described."
    )
    """Appended to `user_prompt` when retrying after an invalid response."""

    @property
    def estimated_tokens(self) -> int:
        """The estimated number of input tokens."""
        return (count_bytes(self.system_prompt) + count_bytes(self.user_prompt)) // BYTES_PER_TOKEN

    @property
    def retry_request(self) -> CompletionRequest[T]:
        return replace(self, user_prompt=f"{self.user_prompt}\n\n{self.retry_prompt}")

    def build_body(self, model: str) -> JsonObject:
        """Return the request body for `model`, with only the parameters that all OpenAI models accept."""
        user_prompt = (
            self.user_prompt
            if self.vote_number <= 2
            else f"{self.user_prompt}\n\nThis is reading {self.vote_number}."
        )
        return {
            "model": self.model or model,
            "messages": [
                {"role": "system", "content": _replace_surrogates(self.system_prompt)},
                {"role": "user", "content": _replace_surrogates(user_prompt)},
            ],
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": self.schema_name, "strict": True, "schema": self.schema},
            },
            "max_completion_tokens": self.max_output_tokens,
        }


def _replace_surrogates(text: str) -> str:
    """Replace lone surrogates in `text`, which servers reject."""
    return text.encode(errors="replace").decode()


def build_object_schema(**properties: JsonObject) -> JsonObject:
    """Return a strict JSON Schema for an object in which all `properties` are required."""
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


class InvalidResponseError(ValueError):
    """A response matches the schema but is invalid. The message is a clause that gives the reason."""


class CompletionError(Exception):
    """A request has no valid response. The message is `cause` followed by `hint`, and contains no secret."""

    def __init__(self, cause: str, hint: str | None = None) -> None:
        super().__init__(f"{cause} {hint}" if hint else cause)
        self.cause = cause
        self.hint = hint


class ContextLengthError(CompletionError):
    def __init__(self, context_limit: int | None) -> None:
        super().__init__(
            "The request exceeds the model's context length.",
            "Give the model at least 8,192 tokens of context (OLLAMA_CONTEXT_LENGTH for Ollama).",
        )
        self.context_limit = context_limit
        """The context length in tokens, if the server reported it."""
