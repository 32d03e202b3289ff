"""Compares text as a reader sees it, ignoring typographic variants and invisible characters."""

import re
import unicodedata
from functools import cached_property, lru_cache

_TYPOGRAPHIC_VARIANTS = {
    **dict.fromkeys("‘’‚‛ʼ′", "'"),
    **dict.fromkeys("“”„‟″", '"'),
    **dict.fromkeys("‐‑‒–−", "-"),
    **dict.fromkeys("\u2028\u2029", "\n"),
    "…": "...",
}
_VARIATION_SELECTORS = range(0xFE00, 0xFE10)
_LIGATURES = range(0xFB00, 0xFB07)
_NON_ASCII = re.compile(r"[^\x00-\x7f]")
_TERMINAL_STYLE = re.compile(r"\x1b\[[0-9;]*m")
_MARKDOWN_EMPHASIS = re.compile(r"(?<![\w*`])(\*{1,3}|_{1,3}|`)(?=\S)([^*`\n]{1,200}?)(?<=\S)\1(?![\w*`])")


@lru_cache(maxsize=4096)
def _normalize_character(character: str) -> str:
    category = unicodedata.category(character)
    if category == "Cf" or ord(character) in _VARIATION_SELECTORS:
        return ""
    if category == "Zs":
        return " "
    if ord(character) in _LIGATURES or unicodedata.decomposition(character).startswith("<wide>"):
        return unicodedata.normalize("NFKC", character)
    return _TYPOGRAPHIC_VARIANTS.get(character, character)


def normalize_visible_text(text: str) -> str:
    """Return `text` with plain quotes, hyphens and spaces, composed accents, and no invisible characters.

    NFKC is not used, because it also merges text that looks different, such as `x²` and `x2`.
    """
    text = _TERMINAL_STYLE.sub("", text.replace("\r\n", "\n"))
    return unicodedata.normalize("NFC", _NON_ASCII.sub(lambda match: _normalize_character(match[0]), text))


class VisibleText:
    """A `text` to search as a reader would. It is normalized at most once."""

    def __init__(self, text: str) -> None:
        self.text = text

    @cached_property
    def normalized(self) -> str:
        return normalize_visible_text(self.text)

    @cached_property
    def renderings(self) -> list[str]:
        """The text as written, normalized, and normalized without Markdown emphasis."""
        without_emphasis = _MARKDOWN_EMPHASIS.sub(r"\2", self.normalized)
        return list(dict.fromkeys([self.text, self.normalized, without_emphasis]))

    def contains_text(self, search_text: str) -> bool:
        """Return whether a reader would find `search_text` in the text, where a space may be a line break.

        A `search_text` with no letter or digit asks about the characters themselves, and is compared exactly.
        """
        if search_text in self.text or not any(map(str.isalnum, search_text)):
            return search_text in self.text
        pattern = re.compile(r"\s+".join(map(re.escape, normalize_visible_text(search_text).split(" "))))
        return any(map(pattern.search, self.renderings))

    def describe_invisible_difference(self, search_text: str) -> str | None:
        """Name the code point by which a passage differs from `search_text`, if they look alike.

        That is the case for a letter of another script, such as the Cyrillic `а`, and for a tab.
        """
        search_text = normalize_visible_text(search_text)
        pattern = "".join(
            r"\s" if character.isspace() else rf"(?:{re.escape(character)}|[\u0370-\u052f])"
            for character in search_text
        )
        for match in re.finditer(pattern, self.normalized) if search_text else ():
            differences = [pair for pair in zip(match[0], search_text, strict=True) if pair[0] != pair[1]]
            if 0 < len(differences) <= len(search_text) // 3:
                actual, expected = map(_format_code_point, differences[0])
                return f"it has {actual} in place of {expected}"
        return None


def _format_code_point(character: str) -> str:
    return f"U+{ord(character):04X} {unicodedata.name(character, '')}".strip()
