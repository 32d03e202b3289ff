"""The `version` field of stored files. It does not import pydantic, so trace readers load quickly."""

from mast_ci.errors import MastError

FORMAT_VERSION = 1


class VersionError(MastError, ValueError):
    """An unsupported format version. It is a ValueError so that pydantic validators can raise it."""


def check_version(value: object) -> int:
    """Return `value` as a supported format version. Raises VersionError."""
    text = str(value).strip().removesuffix(".0")[:40]
    if text == str(FORMAT_VERSION):
        return FORMAT_VERSION
    if text.isdecimal() and int(text) > FORMAT_VERSION:
        raise VersionError(f"format version {text} is newer than this mast-ci knows", "Upgrade mast-ci.")
    raise VersionError(f"'{value!s:.40}' is not a format version", f"Write 'version: {FORMAT_VERSION}'.")
