"""The author's lines, as the comments that generated source quotes them in: `# > kernel.py:12: acc += a @ b`."""

import re

from tilewright.core.errors import Location

_QUOTE = re.compile(r"^( *(?:#|//) >) .*[^\\\s]$", re.MULTILINE)


def plain(text: str) -> str:
    """One line of printable ASCII. It ends in no backslash, by which C++ would join the next line to a comment."""
    escaped = re.sub(r"[^ -~]", lambda found: found[0].encode("unicode_escape").decode(), text)
    return escaped.rstrip("\\ ")


def quote(location: Location, width: int) -> str:
    """Always one line, so that no line of code moves when the author's text changes."""
    text = plain(f"> {location}: {location.text}")
    return text if len(text) <= width else f"{text[: width - 4]} ..."


def without_quotes(source: str) -> str:
    """All that decides a binary, line numbers included. It stays the same when a kernel moves within its file."""
    return _QUOTE.sub(r"\1", source)
