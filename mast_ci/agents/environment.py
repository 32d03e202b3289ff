"""Filters CI credentials out of the agent's environment."""

import re
from collections.abc import Mapping

_CI_TOKEN_VARIABLES = (
    "GITHUB_TOKEN",
    "GH_TOKEN",
    "GH_ENTERPRISE_TOKEN",
    "GITHUB_ENTERPRISE_TOKEN",
    "INPUT_TOKEN",
    "ACTIONS_RUNTIME_TOKEN",
    "ACTIONS_ID_TOKEN_REQUEST_TOKEN",
    "GITLAB_TOKEN",
    "CI_JOB_TOKEN",
)
_JUDGE_KEY_VARIABLE = "MAST_JUDGE_API_KEY"
_PROVIDER_KEY = re.compile(r"(?!INPUT_|MAST_)\w+_(?:KEY|TOKEN|TOKEN_BEDROCK)|API_KEY")
_COMMAND_FILE_VARIABLES = (
    "GITHUB_ENV",
    "GITHUB_OUTPUT",
    "GITHUB_PATH",
    "GITHUB_STATE",
    "GITHUB_STEP_SUMMARY",
)
_MIN_TOKEN_LENGTH = 12

WITHHELD_VARIABLES = frozenset(
    (*_CI_TOKEN_VARIABLES, _JUDGE_KEY_VARIABLE, *_COMMAND_FILE_VARIABLES, "MAST_CI_CONTAINER")
)


def build_agent_environment(environment: Mapping[str, str]) -> dict[str, str]:
    """Return `environment` without CI tokens, the judge's key and the CI runner's command files.

    Copies of a token under other names are removed too. A provider's variable, such as ANTHROPIC_API_KEY,
    belongs to the agent and is kept even if the judge uses the same key.
    """

    def contains_secret(value: str, *names: str) -> bool:
        return any(
            len(token := environment.get(name, "")) >= _MIN_TOKEN_LENGTH and token in value for name in names
        )

    return {
        name: value
        for name, value in environment.items()
        if name not in WITHHELD_VARIABLES
        and (name == "OPENAI_API_KEY" or not contains_secret(value, *_CI_TOKEN_VARIABLES))
        and (_PROVIDER_KEY.fullmatch(name) or not contains_secret(value, _JUDGE_KEY_VARIABLE))
    }
