"""The result of agent detection, and the names that suggest an agent or its input."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

AGENT_KEYWORD = re.compile(r"(?i)agent|assistant|bot\b")
ROOT_AGENT_NAME = re.compile(r"(?i)triage|root|main|supervisor|orchestrat|router|manager|coordinator")
INPUT_NAME = re.compile(
    r"(?:(?:user|customer)[_-])?(?:input|prompt|text|message|query|question|task|topic|request|goal)"
)
GRAPH_DESCRIPTION = "a LangGraph graph"

type SettingValue = str | list[str] | dict[str, str]


@dataclass(frozen=True)
class DetectedAgent:
    config_key: str
    """The key under `agent` in mast.yml: `python`, `node`, `command` or `start`."""
    value: str | list[str]
    description: str
    file: str
    score: int
    extra_settings: Mapping[str, SettingValue] = field(default_factory=dict)
    """The other keys under `agent` that `config_key` needs."""

    def __str__(self) -> str:
        value = self.value if isinstance(self.value, str) else json.dumps(self.value)
        return f"`{self.config_key}: {value}`, {self.description} in {self.file}"
