"""Breaks the long lines of Python or C++, at brackets and at the loosest operators, as a formatter would.

total = (
    first(x) * y
    + second(x)
)
"""

import re
import textwrap

WIDTH = 120
INDENT = "    "
_LEAST_ROOM = 40  # that a line gets, however deep it lies
_SHORT = 32  # a list shares lines unless an item is longer
_COMMA = r"(?<=[,;]) "
# The spaces at which an expression may break, from the loosest operator to the tightest.
_OPERATORS = [rf" (?=(?:{x}) )" for x in ("for", "[?:]", r"\|\|?|&&?|\^", "[<>]=?|[=!]=", "<<|>>", "[+-]", r"\*|//?|%")]
_PLAIN_STRING = re.compile(r'"([^"\\]+)"(,?)')
_LITERAL = re.compile(r'"(?:\\.|[^"\\])*"|(?<=\w)<[\w ,]*>')  # a string, or a template's arguments


def fold(text: str, mark: str) -> str:
    """`mark` starts a comment. Within triple quotes, which hold PTX, a line breaks only after a semicolon."""
    lines, is_in_string = list[str](), False
    for line in text.split("\n"):
        code = line.lstrip()
        indent = line.removesuffix(code)
        if code.startswith(mark) and not is_in_string:
            lines += [line] if _fits(code, indent) else _comment(code.removeprefix(mark), indent + mark)
        elif '"""' in code or _fits(code, indent):
            lines.append(line)
            is_in_string ^= code.count('"""') % 2 == 1
        elif is_in_string:
            lines += [indent + row for row in _filled(re.split(r"(?<=;) +", code), indent)]
        else:
            if (end := _blank_literals(code).find(f"  {mark} ")) > 0:
                lines += _comment(code[end:].lstrip().removeprefix(mark), indent + mark)
                code = code[:end]
            lines += _statement(code, indent)
    return "\n".join(lines)


def room(indent: str) -> int:
    return max(WIDTH - len(indent), _LEAST_ROOM)


def _fits(code: str, indent: str) -> bool:
    return len(code) <= room(indent)


def _comment(text: str, start: str) -> list[str]:
    start += text.removesuffix(text.lstrip())
    return [start + line for line in textwrap.wrap(text.strip(), room(start), break_on_hyphens=False)]


def _blank_literals(code: str) -> str:
    return _LITERAL.sub(lambda found: "_" * len(found[0]), code)


def _outermost(code: str) -> str:
    """`code` with a dot for each letter that lies within brackets."""
    letters, depth = [], 0
    for letter in _blank_literals(code):
        depth -= letter in ")]}"
        letters.append("." if depth > 0 else letter)
        depth += letter in "([{"
    return "".join(letters)


def _statement(code: str, indent: str) -> list[str]:
    """Python breaks a line only within brackets, so a string, or a value with operators, is given a pair."""
    found = re.fullmatch(r"(?:.*? = |return |if (?=.*:$))(.*?)[;:]?", _outermost(code))
    if _fits(code, indent) or not found or re.search(_COMMA, found[1]):
        return _opened(code, indent)
    start, end = found.span(1)
    if not (re.search("|".join(_OPERATORS), found[1]) or _PLAIN_STRING.fullmatch(code[start:end])):
        return _opened(code, indent)
    return [f"{indent}{code[:start]}(", *_expression(code[start:end], indent + INDENT), f"{indent}){code[end:]}"]


def _opened(code: str, indent: str) -> list[str]:
    """Gives what its longest brackets hold lines of its own."""
    spans = [found.span(1) for found in re.finditer(r"[(\[{](\.+)[)\]}]", _outermost(code))]
    if _fits(code, indent) or not spans:
        return [indent + code]
    start, end = max(spans, key=lambda span: span[1] - span[0])
    return [indent + code[:start], *_expression(code[start:end].strip(), indent + INDENT), indent + code[end:]]


def _expression(code: str, indent: str) -> list[str]:
    if _fits(code, indent):
        return [indent + code]
    if string := _PLAIN_STRING.fullmatch(code):
        parts = textwrap.wrap(string[1], room(indent) - 3, drop_whitespace=False, break_on_hyphens=False)
        return [*(f'{indent}"{part}"' for part in parts[:-1]), f'{indent}"{parts[-1]}"{string[2]}']
    outermost = _outermost(code)
    if not (pattern := next((x for x in (_COMMA, *_OPERATORS) if re.search(x, outermost)), None)):
        return _opened(code, indent)
    cuts = [found.start() for found in re.finditer(pattern, outermost)]
    pieces = [code[start + 1 : end] for start, end in zip([-1, *cuts], [*cuts, len(code)], strict=True)]
    rows = _filled(pieces, indent) if pattern != _COMMA or max(map(len, pieces)) <= _SHORT else pieces
    return [line for row in rows for line in _expression(row, indent)]


def _filled(pieces: list[str], indent: str) -> list[str]:
    rows = pieces[:1]
    for piece in pieces[1:]:
        joined = f"{rows[-1]} {piece}"
        rows[-1:] = [joined] if _fits(joined, indent) else [rows[-1], piece]
    return rows
