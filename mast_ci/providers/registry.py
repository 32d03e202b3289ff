"""Selection of the `ProviderFormat` for an endpoint, a body or a stream."""

import re

from mast_ci.json_values import JsonObject
from mast_ci.providers.anthropic import AnthropicFormat
from mast_ci.providers.base import ProviderFormat
from mast_ci.providers.bedrock import BedrockFormat
from mast_ci.providers.bedrock_invoke import BedrockInvokeFormat
from mast_ci.providers.gemini import GeminiFormat
from mast_ci.providers.gemini_interactions import GeminiInteractionsFormat
from mast_ci.providers.ollama import OllamaFormat
from mast_ci.providers.openai_chat import OpenAIChatFormat
from mast_ci.providers.openai_responses import OpenAIResponsesFormat
from mast_ci.providers.sse import parse_sse_events
from mast_ci.wording import join_with_and

OPENAI_CHAT = OpenAIChatFormat()
OPENAI_RESPONSES = OpenAIResponsesFormat()
ANTHROPIC = AnthropicFormat()
GEMINI = GeminiFormat()
GEMINI_INTERACTIONS = GeminiInteractionsFormat()
BEDROCK = BedrockFormat()
PROVIDER_FORMATS = (
    OllamaFormat(),
    BedrockInvokeFormat(),
    GEMINI_INTERACTIONS,
    GEMINI,
    BEDROCK,
    ANTHROPIC,
    OPENAI_RESPONSES,
    OPENAI_CHAT,
)
"""In detection order: the formats with the most distinctive bodies come first."""
SUPPORTED_API_NAMES = join_with_and(
    (provider.name for provider in reversed(PROVIDER_FORMATS)), len(PROVIDER_FORMATS)
)

_TOOL_FREE_ENDPOINT = re.compile(
    r"""GET[ ].*/models(?:/[^ ]*)?
      | .*/(?:embeddings|moderations|rerank|tokenize|count_tokens|count-tokens|input_tokens)/?
      | .*/(?:audio|images|vector_stores|conversations|cachedContents|guardrail)(?:/.*)?
      | (?:POST|DELETE)[ ].*/files(?:/[^/]*)?
      | .*(?::|%3A)(?:countTokens|embedContent|batchEmbedContents)
      | .*/count-tokens(?::|%3A)rawPredict
      | .*/model/[^/]*(?:embed|rerank)[^/]*/invoke
      | GET[ ]/ | \w+[ ]/api/(?:embed|show|tags|ps|version|pull|web_search|web_fetch)
      | (?:HEAD|OPTIONS)[ ].*""",
    re.VERBOSE,
)
_STATELESS_ENDPOINT = re.compile(
    r"POST .*(?:/(?:embeddings|moderations|rerank)/?|(?::|%3A)(?:embedContent|batchEmbedContents)"
    r"|/model/[^/]*(?:embed|rerank)[^/]*/invoke|/api/(?:embed|show))"
)


def get_format_for_endpoint(endpoint: str) -> ProviderFormat | None:
    """Return the format of `endpoint`, such as `POST /v1/messages`; None if it is not a supported
    model call.
    """
    method, _, path = endpoint.partition(" ")
    return next(
        (
            provider
            for provider in PROVIDER_FORMATS
            if method == "POST" and provider.path_pattern.fullmatch(path)
        ),
        None,
    )


def detect_provider_format(body: JsonObject) -> ProviderFormat | None:
    """Detect the format of `body`: a request, reply or first stream event stored without its endpoint."""
    return next((provider for provider in PROVIDER_FORMATS if provider.matches_body(body)), None)


def normalize_block(block: JsonObject) -> JsonObject:
    """Convert an untyped Gemini or Bedrock `block` to a typed one. An empty block becomes `{}`."""
    for provider in (GEMINI, BEDROCK):
        if "type" not in block:
            block = provider.convert_part(block)
    return block


def is_stateless_endpoint(endpoint: str) -> bool:
    """Return whether `endpoint` is a side-effect-free call, such as embeddings, whose response is
    reusable.
    """
    return bool(_STATELESS_ENDPOINT.fullmatch(endpoint))


def is_tool_free_endpoint(endpoint: str) -> bool:
    """Return whether the responses of `endpoint`, which is not a model call, never contain tool calls."""
    return is_credential_endpoint(endpoint) or bool(_TOOL_FREE_ENDPOINT.fullmatch(endpoint))


def is_credential_endpoint(endpoint: str) -> bool:
    """Return whether `endpoint` exchanges credentials, so that neither of its bodies may be stored."""
    return endpoint.rstrip("/").endswith("/oauth/token")


def assemble_stream(stream: str) -> JsonObject | None:
    """Assemble the SSE text `stream` into a reply; None if it is an error, truncated or malformed."""
    data = stream.encode(errors="replace")
    provider = next(filter(None, map(detect_provider_format, parse_sse_events(data))), None)
    reply = provider.read_stream(data) if provider else None
    return reply if provider and reply and not provider.get_failure(reply) else None
