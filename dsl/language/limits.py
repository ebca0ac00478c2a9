"""How large a kernel may be. One past these is refused as it is traced, before any pass spends time on it."""

from tilewright.core.errors import LanguageError
from tilewright.ir.ops import Cast, Load, Map, Relabel
from tilewright.ir.tile import Block, Value

MOST_OPERATIONS = 8192  # once Python's own loops are unrolled
MOST_ITEMS = 1024  # in a list
DEEPEST_NEST = 8  # of run-time loops, each of which traces its body at least twice if it carries a value
DEEPEST_BRANCH = 48  # in run-time branches, loops and grids. Python takes 100 levels, in CuTe DSL too
MOST_BRANCHES = 512  # with run-time tests, in a chain of `elif`s
LONGEST_CHAIN = 256  # of elementwise operations, each using the one before. The passes recurse along it
_LONGEST_EXPRESSION = 32  # vendors' parsers limit the depth of brackets

UNROLLED = "Python's loops are unrolled. Make this one tw.loop(count), over tiles, or else tw.loop(tw.each(count))."
TOO_DEEP = f"This is inside {DEEPEST_BRANCH} run-time branches, loops and grids, which is the limit."
FLATTEN = "Join tests with &, or use tw.where."


def limit_depth(body: Block, depth: int = 0) -> None:
    """The tracer's own count misses the levels that a long chain of `elif`s is given when it ends."""
    for op in body.ops:
        if op.blocks and depth == DEEPEST_BRANCH:
            raise LanguageError(TOO_DEEP, FLATTEN, op.location)
        for block in op.blocks:
            limit_depth(block, depth + 1)


def limit_chains(body: Block) -> None:
    """Refuses too long a chain, and names a value in each long expression, so that it is printed as a statement."""
    lengths: dict[Value, int] = {}
    unnamed: dict[Value, int] = {}
    users = body.users()
    for op in body.find(Map, Cast, Relabel, Load):
        for counts in lengths, unnamed:
            counts[op.result] = 1 + max((counts.get(x, 0) for x in op.operands), default=0)
        if lengths[op.result] > LONGEST_CHAIN:
            fact = f"This ends a chain of over {LONGEST_CHAIN} operations, each of which uses the one before."
            raise LanguageError(fact, UNROLLED, op.location)
        if unnamed[op.result] == _LONGEST_EXPRESSION:
            op.result.name = op.result.name or "partial"
        if op.result.name or len(users[op.result]) > 1:  # such a value is a statement already
            unnamed[op.result] = 0
