"""Detection of volatile values, which differ between runs: ids, times, ports and paths."""

import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mast_ci.json_values import map_strings

VALUE_MASK = "\0"

_WEEKDAY = r"(?:(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)[a-z]{0,6},? )?"
_MONTH = r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]{0,6}"
_SECONDS = r":\d\d(?:[.,]\d{1,9})?"
_ZONE = r"(?: ?[AP]M)?(?:Z|[+-]\d\d:?\d\d)?"
_DATE = rf"\d{{4}}[-/]\d\d[-/]\d\d|\d\d?[/.]\d\d?[/.]\d{{4}}|{_MONTH} \d\d?,? \d{{4}}|\d\d? {_MONTH} \d{{4}}"
_VOLATILE_PATTERNS = (
    rf"{_WEEKDAY}(?:{_DATE})(?:(?:T|,? | at )\d\d?:\d\d(?:{_SECONDS})?{_ZONE})?",
    rf"\d\d:\d\d{_SECONDS}{_ZONE}",
    r"(?:127\.0\.0\.1|localhost):\d{4,5}",
    r"(?:[a-z]{1,12}[_-]){0,2}(?i:[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12})",
    r"(?:[a-z]{1,12}[_-]){1,2}(?=[a-z]{0,64}[\dA-Z])[A-Za-z\d]{12,128}",
    r"1\d{9}\.\d{1,9}",
    r"(?:0x)?(?i:[\da-f]{8,128})",
    r"[\dA-HJKMNP-TV-Z]{26}",
)
_PLACEHOLDER = r"<<mast:\d{1,9}>>"
_TEMPORARY_DIRECTORY = r"(?:/private)?(?:/var/folders/\w{1,9}/[\w+-]{1,64}/T|/var/tmp|/tmp)"
# A value starts a word, or follows an escape such as "\n" in JSON within a string.
# A placeholder counts as the end of a word, like the value that it replaces.
_START = r"(?:(?<![A-Za-z\d\\])(?<!\d>>)|(?<=\\[nrt]))"
_END = r"(?![A-Za-z\d])"
_CHECKOUT_PATH_PATTERN = re.compile(r"/[^\s\"']*/mast-control-[\w-]+/files/[^/\s\"']+")
_MASKED_PATH_PATTERN = re.compile(rf"{VALUE_MASK}(?:/[\w.@+-]+)+")


def format_placeholder(number: int) -> str:
    """Return the placeholder that a recording stores for an agent-generated volatile value."""
    return f"<<mast:{number}>>"


class VolatileValueScanner:
    def __init__(self, project_directory: Path) -> None:
        directories = sorted(
            {str(project_directory.resolve()), str(project_directory.absolute())} - {"/"}, reverse=True
        )
        temporary = rf"(?:{re.escape(tempfile.gettempdir())}|{_TEMPORARY_DIRECTORY})/[\w-]{{1,255}}"
        paths = "|".join([*(rf"{re.escape(directory)}(?![\w-])" for directory in directories), temporary])
        self._pattern = re.compile(
            rf"{_PLACEHOLDER}|{VALUE_MASK}|{_START}(?:{paths}|{'|'.join(_VOLATILE_PATTERNS)}){_END}"
        )
        self._cache: dict[str, tuple[str, list[str]]] = {}

    def is_volatile(self, text: str) -> bool:
        return bool(self._pattern.fullmatch(text))

    def extract_values(self, text: str) -> tuple[str, list[str]]:
        """Return `text` with each volatile value replaced by `VALUE_MASK`, and the list of values."""
        if text not in self._cache:
            self._cache[text] = self._pattern.sub(VALUE_MASK, text), self._pattern.findall(text)
        return self._cache[text]

    def mask_values(self, value: Any) -> Any:
        return map_strings(value, lambda text: self.extract_values(text)[0])

    def replace_values(self, value: Any, replacement: Callable[[str], str]) -> Any:
        def replace_in_text(text: str) -> str:
            masked, values = self.extract_values(text)
            return fill_masks(masked, [replacement(volatile_value) for volatile_value in values])

        return map_strings(value, replace_in_text)


def mask_volatile_text(text: str, scanner: VolatileValueScanner) -> str:
    """Mask the ids and timestamps in `text`, and the paths in either side's directory."""
    masked, _ = scanner.extract_values(_CHECKOUT_PATH_PATTERN.sub(VALUE_MASK, text))
    return _MASKED_PATH_PATTERN.sub(VALUE_MASK, masked)


def fill_masks(masked: str, values: list[str]) -> str:
    return "".join(
        segment + value for segment, value in zip(masked.split(VALUE_MASK), [*values, ""], strict=True)
    )
