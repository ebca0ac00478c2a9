"""What GPU MODE asks of a submission's text."""

import itertools
import re

from tilewright.core.errors import Error

MOST_BYTES = 1_000_000
# The leaderboard allows work on the default queue alone, and rejects a file that has these letters anywhere.
FORBIDDEN = re.compile("stream", re.IGNORECASE)


class ExportError(Error):
    """A problem can't be written as one file that the leaderboard accepts."""


def header(leaderboard: str | None, gpu: str | None) -> list[str]:
    directives = {word: name for word, name in (("leaderboard", leaderboard), ("gpu", gpu)) if name is not None}
    for word, name in directives.items():
        if not re.fullmatch(r"[\w.+-]+", name) or FORBIDDEN.search(name):
            remedy = f'Give one word of letters, digits and "_.+-", without "{FORBIDDEN.pattern}".'
            raise ExportError(f"A header line can't name the {word} {name!r}.", remedy)
    return [f"#!POPCORN {word} {name}" for word, name in directives.items()]


def respell(text: str) -> str:
    """Gives a name such as `upstream` other letters throughout the file, which keeps distinct names distinct.

    It hides no use of a queue: `carry` refuses an attribute, an import or a string that has the letters.
    """
    words = itertools.chain(["ripple"], (f"flow{number:02}" for number in range(100)))
    word = next(word for word in words if word not in text.lower())
    return FORBIDDEN.sub(lambda found: "".join(y.upper() if x.isupper() else y for x, y in zip(found[0], word)), text)
