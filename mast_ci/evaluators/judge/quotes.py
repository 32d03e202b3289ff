"""Locate a model's quote in the source text, and return the source's exact text."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from functools import cached_property
from itertools import accumulate, islice

MIN_QUOTE_LETTERS = 4
MAX_QUOTE_LENGTH = 600
_MIN_SIMILARITY = 0.9
_ANCHOR_LENGTH = 10
_MAX_CANDIDATES = 40

# An escaped line break in JSON is whitespace, so its letter is not part of the next word.
_WORD_PATTERN = re.compile(r"\\[nrt]|([^\W_]+)")
_ELLIPSIS_PATTERN = re.compile(r"\.\.\.|…")
_SIGNIFICANT_TOKEN_PATTERN = re.compile(
    r"\d+|\b(?:no|not|never|none|cannot|without|true|false|un\w+)\b|n['’]t\b"
)


def _extract_letters(text: str) -> str:
    return "".join(word.lower() for word in _WORD_PATTERN.findall(text))


def _extract_significant_tokens(text: str) -> list[str]:
    """Return the numbers and negations in `text`, which must match exactly even in a fuzzy match."""
    return [
        "not" if word in ("n't", "n’t", "cannot") else word
        for word in _SIGNIFICANT_TOKEN_PATTERN.findall(text.lower())
    ]


class _IndexedText:
    def __init__(self, text: str) -> None:
        self.text = text

    @cached_property
    def letters(self) -> str:
        return _extract_letters(self.text)

    @cached_property
    def _word_offsets(self) -> tuple[list[tuple[int, int]], list[int]]:
        """The span of each word in `text`, and its end offset in `letters`."""
        words = [match for match in _WORD_PATTERN.finditer(self.text) if match[1]]
        return [word.span() for word in words], list(accumulate(len(word[1].lower()) for word in words))

    def extract_words(self, start: int, end: int) -> str:
        """Return the whole words of `text` that contain `letters[start:end]`."""
        spans, ends = self._word_offsets
        return self.text[spans[bisect_right(ends, start)][0] : spans[bisect_left(ends, end)][1]]


class QuoteFinder:
    """Searches `texts` for a quote, ignoring whitespace, case, punctuation, ellipses and small typos."""

    def __init__(self, texts: Sequence[str]) -> None:
        self._indexed_texts = [_IndexedText(text) for text in texts]

    def find_quote(self, quote: str, nearest_index: int) -> tuple[int, str] | None:
        """Return the index and matched text of the match for `quote` that is closest to `nearest_index`."""
        quote = quote.strip()
        search_order = sorted(range(len(self._indexed_texts)), key=lambda index: abs(index - nearest_index))
        if len(_extract_letters(quote)) < MIN_QUOTE_LETTERS:
            # A quote this short is accepted only if it is an entire text.
            full_match = (
                index for index in search_order if quote and self._indexed_texts[index].text.strip() == quote
            )
            return next(((index, quote) for index in full_match), None)
        match = self._find_normalized_match(quote, search_order) or self._find_fuzzy_match(
            quote[:MAX_QUOTE_LENGTH], search_order
        )
        return (match[0], match[1][:MAX_QUOTE_LENGTH]) if match else None

    def find_exact_quote(self, quote: str) -> tuple[int, str] | None:
        """Return the last match for `quote`, allowing no typos: seat 23A must not match 23B."""
        search_order = list(reversed(range(len(self._indexed_texts))))
        if not _extract_letters(quote):
            return None
        if len(_extract_letters(quote)) >= MIN_QUOTE_LETTERS:
            match = self._find_normalized_match(quote, search_order)
            return (match[0], match[1][:MAX_QUOTE_LENGTH]) if match else None
        word = re.compile(rf"(?<!\w){re.escape(quote)}(?!\w)", re.ASCII)
        return next(
            ((index, quote) for index in search_order if word.search(self._indexed_texts[index].text)), None
        )

    def _find_normalized_match(self, quote: str, search_order: list[int]) -> tuple[int, str] | None:
        fragments = [fragment for fragment in _ELLIPSIS_PATTERN.split(quote) if _extract_letters(fragment)]
        normalized_fragments = [(fragment, _extract_letters(fragment)) for fragment in fragments]
        for index in search_order:
            source = self._indexed_texts[index]
            if quote in source.text:
                return index, quote
            if excerpt := _match_fragments(normalized_fragments, source):
                return index, excerpt
        return None

    def _find_fuzzy_match(self, quote: str, search_order: list[int]) -> tuple[int, str] | None:
        letters = _extract_letters(quote)
        for index, start in islice(self._iter_candidate_offsets(letters, search_order), _MAX_CANDIDATES):
            excerpt = _find_similar_span(letters, self._indexed_texts[index], start)
            if excerpt and _extract_significant_tokens(excerpt) == _extract_significant_tokens(quote):
                return index, excerpt
        return None

    def _iter_candidate_offsets(self, letters: str, search_order: list[int]) -> Iterator[tuple[int, int]]:
        """Yield the text index and start offset implied by each matching short substring of `letters`."""
        offsets = range(0, len(letters) - _ANCHOR_LENGTH + 1, max(_ANCHOR_LENGTH // 2, len(letters) // 8))
        for index in search_order:
            text = self._indexed_texts[index].letters
            positions = ((text.find(letters[offset : offset + _ANCHOR_LENGTH]), offset) for offset in offsets)
            for start in dict.fromkeys(position - offset for position, offset in positions if position >= 0):
                yield index, start


def _match_fragments(fragments: list[tuple[str, str]], source: _IndexedText) -> str | None:
    """Match the `fragments` of an elided quote in order. Return only the longest if they are far apart."""
    spans, position = [], 0
    for fragment, letters in fragments:
        start = source.letters.find(letters, position)
        position = start + len(letters)
        if start < 0 or _extract_significant_tokens(
            source.extract_words(start, position)
        ) != _extract_significant_tokens(fragment):
            return None
        spans.append((start, position))
    longest = max(spans, key=lambda span: span[1] - span[0])
    if longest[1] - longest[0] < (MIN_QUOTE_LETTERS if len(spans) == 1 else _ANCHOR_LENGTH):
        return None
    full_match = source.extract_words(spans[0][0], position)
    return full_match if len(full_match) <= MAX_QUOTE_LENGTH else source.extract_words(*longest)


def _find_similar_span(letters: str, source: _IndexedText, start: int) -> str | None:
    margin = len(letters) // 5
    offset = max(0, start - margin)
    region = source.letters[offset : start + len(letters) + margin]
    matcher = SequenceMatcher(None, letters, region, autojunk=False)
    blocks = [block for block in matcher.get_matching_blocks() if block.size >= 3]
    if not blocks:
        return None
    first, last = blocks[0].b, blocks[-1].b + blocks[-1].size
    similarity = 2 * sum(block.size for block in blocks) / (len(letters) + last - first)
    return source.extract_words(offset + first, offset + last) if similarity >= _MIN_SIMILARITY else None
