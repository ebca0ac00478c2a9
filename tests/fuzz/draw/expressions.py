"""Draws scalars, conditions and elementwise expressions, as text. Floats stay near 1, so that no term drowns another.

A new elementwise operation is an entry in one of the tables here.
"""

import math

import tilewright as tw
from tests.fuzz.arguments import Integers, Random
from tests.fuzz.draw import positions
from tests.fuzz.draw.captures import captured
from tests.fuzz.draw.draft import WHOLE
from tests.fuzz.draw.dtypes import BF16, BOOL, DTYPES, F16, F32, FORMATS, FP8, I32, I64, INTEGERS, draw_format, name_of
from tests.fuzz.draw.loops import is_bounded_by_row
from tests.fuzz.draw.rearrangements import rearranged
from tests.fuzz.draw.tensors import blocked_axes, draw_view, load, take_blocks

UNARY = (
    *("-{}", "abs({})", "tw.tanh({})", "tw.sigmoid({})", "tw.exp(tw.minimum({}, 2.0))", "tw.maximum({}, 0.0)"),
    *("tw.sqrt(abs({}) + 0.5)", "tw.rsqrt(abs({}) + 0.5)", "tw.log(abs({}) + 0.5)"),
    *("({}).to(torch.bfloat16)", "({}).to(torch.float16)"),
)
FUNCTIONS = {
    "exp2": "tw.exp2(tw.minimum({}, 2.0))",
    "log2": "tw.log2(abs({}) + 0.5)",
    "sin": "tw.sin({} * 3)",
    "cos": "tw.cos({} * 40)",
    "erf": "tw.erf({})",
    **{name: f"tw.{name}({{}} * 2.5) * 0.375" for name in ("floor", "ceil", "round")},
}
BINARY = (
    *("({} + {})", "({} - {})", "({} * {})") * 3,
    *("({} / (abs({}) + 1))", "tw.maximum({}, {})", "tw.minimum({}, {})", "tw.where({0} > 0.25, {1}, {0})"),
)
INTEGER_UNARY = ("(-{})", "(~{})", "abs({})", "({} ** 2)", "({}).to(torch.int32)", "({}).to(torch.int64)")
INTEGER_BINARY = (
    *(f"({{}} {operator} {{}})" for operator in ("+", "-", "*", "//", "%", "&", "|", "^")),
    *("tw.maximum({}, {})", "tw.minimum({}, {})", "tw.where({0} < {1}, {0}, 7)", "tw.where({0} >= {1}, -1, {0})"),
)
DIVISORS = (1, 2, 3, 7, 10, 641, 4096, 1000003, 2**31 - 1, -1, -4, -7, -(2**31), 2**32, 2**40 + 1, -(3**39), 2**63 - 1)
EXTREME_FLOATS = (3.0e38, -3.0e38, 1e-38, 1e-45, -0.0, 65520.0, 2.0**31, math.inf, -math.inf, math.nan)
EXTREME_INTEGERS = (2**31 - 1, -(2**31), 2**31 - 40, 2**24 + 1, 2**16, 0, -1)


def spread(text, axes, wanted):
    if axes == wanted or not axes:
        return text
    return f"({text}).T" if len(axes) == 2 else f"({text})[{':, None' if axes == wanted[0] else 'None, :'}]"


def scaled(text, exponent):
    return f"({text} * {2.0**exponent})" if exponent else str(text)


def zeros(axes):
    return f"tw.zeros({', '.join(axis.upper() if axis in WHOLE else axis for axis in axes)})"


def part_of(draft, axes):
    return draft.pick(*axes, axes)


# Scalars


def _shape_arithmetic(draft):
    """A float near 1, unless integers wrap on the way to it."""
    draft.note("shape arithmetic near 2^31")
    draft.allow_refusal(tw.ArgumentError)
    extent = max(draft.extents[0]["m"], 1)
    if draft.chance(0.5):
        return f"((M + {draft.declare('i', 2**31 - extent + draft.pick(-1, -1, -2, 0))}) * {2.0**-31})"
    return f"(M * {draft.declare('i', (2**31 - 1) // extent + (extent > 1 and draft.chance(0.4)))} * {2.0**-31})"


def scalar(draft):
    if draft.chance(0.8, "captures"):
        return captured(draft)
    if draft.chance(0.5, "extremes"):
        if "m" in draft.sizes and draft.chance(0.3):
            return _shape_arithmetic(draft)
        draft.note("extreme float scalar")
        return draft.declare("s", draft.pick(*EXTREME_FLOATS))
    if draft.chance(0.15):
        return f"tw.where({flag(draft)}, 0.5, -1.5)"
    return draft.declare("s", draft.pick(0.5, -1.25, 0.3, 2.0))


def flag(draft):
    name, is_negated = draft.declare("flag", draft.chance(0.5)), draft.chance(0.5)
    draft.note("negated bool argument" if is_negated else "bool argument")
    return f"(~{name})" if is_negated else name


def condition(draft):
    """A scalar that no rounding can change."""
    forms = [
        lambda: f"{draft.declare('s', draft.pick(0.5, -1.25, 2.0))} > 0",
        lambda: f"{draft.declare('i', draft.rng.randint(0, 3))} > 0",
        lambda: f"{draft.declare('flags', Integers([draft.rng.randint(-1, 3)]))}[0] > 0",
        lambda: flag(draft),
        lambda: f"{flag(draft)} {draft.pick('&', '|', '^')} {flag(draft)}",
    ]
    return draft.pick(*forms, *[lambda: "g % 2 < 1"] * 3 * (draft.frame != "plain"))()


# Integers and masks


def small_integers(draft, axes):
    terms = []
    for axis in axes:
        term = load(draft, axis, I32)[0] if axis in WHOLE or draft.chance(0.3) else f"{axis}.index"
        terms.append(spread(f"({term} * {draft.rng.randint(1, 5)} - 40)", axis, axes))
    total = draft.pick(" + ", " - ", " ^ ").join(terms)
    return draft.pick("(({}) % 5)", "(({}) // 3 % 4)", "(({}) & 3)", "(({}) % -3)").format(total)


def _integer_leaf(draft, axes):
    part, choice = part_of(draft, axes), draft.rng.random()
    if choice < 0.3:
        draft.note("extreme int scalar")
        return draft.declare("i", draft.pick(*EXTREME_INTEGERS))
    if choice < 0.45:
        return f"({draft.pick(*EXTREME_INTEGERS, 3, -7, 2**32, 2**40 + 1)})"
    if choice < 0.6 and part in "mnkj" and len(part) == 1:
        shift = draft.declare("i", draft.pick(2**31 - 2**20, -(2**31), 2**24 + 1, -1))
        return spread(f"({part}.index + {shift})", part, axes)
    return spread(str(load(draft, part, draft.pick(*INTEGERS, I64, BOOL), is_wild=True)[0]), part, axes)


def _shift(draft, text, axes):
    operator, form = draft.pick("<<", ">>"), draft.pick("a constant", "a tile", "a tile")
    draft.note(operator, f"shift by {form}")
    if form == "a constant":
        return f"({text} {operator} {draft.pick(0, 1, 4, 7, 16, 30, 31, 32, 33, 62, 63, 64, -1)})"
    text, count = draft.rng.sample((text, _integer_leaf(draft, axes)), 2)
    return f"({text} {operator} {draft.pick('{}', '({} & 31)', '({} % 70 - 3)').format(count)})"


def _division(draft, text, axes):
    draft.note("division by a constant")
    divisor = draft.pick(*DIVISORS) if draft.chance(0.6) else draft.rng.randint(2, 2 ** draft.rng.randint(2, 62))
    return f"({text} {draft.pick('//', '%')} {divisor})"


def viewed(draft, axes, dtypes):
    """A load of any bits, as one of `dtypes`."""
    wanted = draft.pick(*dtypes)
    draft.note(f"view as {'floats' if wanted.is_floating_point else 'integers'}")
    if draft.chance(0.25):
        draft.note("view of low bits")
        return f"({load(draft, axes, draft.pick(I64, *[I32] * (wanted != I64)), is_wild=True)[0]} ^ 5).view({wanted})"
    own = draft.pick(*(dtype for dtype in DTYPES if dtype.itemsize == wanted.itemsize and dtype != BOOL))
    return f"{load(draft, axes, own, is_wild=True)[0]}.view({wanted})"


def wide_integers(draft, axes):
    """Arithmetic on integers from their whole range."""
    if draft.chance(0.2):
        text = viewed(draft, axes, INTEGERS)
    else:
        text = str(load(draft, axes, draft.pick(*INTEGERS, I32, I64, I64), is_wild=True)[0])
    for _ in range(draft.pick(0, 1, 1, 2, 3)):
        draft.note("full-range integer arithmetic")
        if draft.chance(0.4):
            text = draft.pick(_shift, _division)(draft, text, axes)
        elif draft.chance(0.25):
            text = draft.pick(*INTEGER_UNARY).format(text)
        else:
            text = draft.pick(*INTEGER_BINARY).format(*draft.rng.sample((text, _integer_leaf(draft, axes)), 2))
    return text


def mask(draft, axes, role="input"):
    """Bools, of which about half are true."""
    if not draft.chance(0.9, "dtypes"):
        return f"({small_integers(draft, axes)} > 0)"
    dtype, part = draft.pick(*DTYPES, I64, BOOL), axes if draft.chance(0.8) else part_of(draft, axes)
    forms = ("{}", "(~{})") if dtype == BOOL else ("({} > 1)", "({} <= 0.5)") if dtype.is_floating_point else ()
    forms = forms or ("({} > 5)", "({} % 2 == 1)", "({} // 2 != 0)", "({}).to(torch.bool)")
    place, _ = load(draft, part, dtype, role=role, is_wild=not dtype.is_floating_point)
    return spread(draft.pick(*forms).format(place), part, axes)


# Floats


def unit(draft, axes, kind=None):
    """A load of floats near 1, of any kind."""
    kind = kind or (draft.pick(*DTYPES) if draft.chance(0.7, "dtypes") else None)
    place, exponent = load(draft, axes, kind, is_unit=True)
    return f"({place} * 1.0)" if kind == BOOL else scaled(place, -exponent)


def _far_positions(draft, axis):
    """Floats near 1, unless the positions wrap."""
    draft.note("positions near 2^31")
    shift = draft.declare("i", positions.near_limit(draft))
    return scaled(draft.pick(f"{axis}.offset({shift}).index", f"({axis}.index + {shift})"), -31)


def positions_of(axis):
    return f"tw.arange({axis.upper()})" if axis in WHOLE else f"{axis}.index"


def _random(draft, axes):
    draft.note("random")
    seed = draft.pick(0, 1234, -1, 2**31 - 1, -(2**40) - 12345, 2**63 - 1)
    seed = str(seed) if draft.chance(0.3) else positions.loaded(draft, seed, I32 if abs(seed) < 2**31 else I64)
    forms = ("{}", "{}", "{}", "({} + 3)", "({} * 4)", "(5 - {})", "({}.to(torch.int64) + 2**32 - 8)")
    own = [spread(draft.pick(*forms).format(positions_of(axis)), axis, axes) for axis in axes]
    if draft.chance(0.2):
        own = [f"{own[0]} * {draft.pick(1000, 1001)} + {own[-1]}"]
    extras = draft.rng.choices(["7", *["g"] * 2 * (draft.frame != "plain")], k=draft.pick(0, 0, 1, 2))
    own = extras + own if draft.chance(0.7) else draft.rng.sample(extras + own, len(extras + own))
    return f"tw.random({seed}, {', '.join(own)})"


def _look_up(draft, axes):
    """In a table that is a tile, or in one that stays in memory."""
    size, is_tile = draft.pick(4, 16, 16, 100, 256), draft.chance(0.7)
    draft.note(f"look-up in a {'tile' if is_tile else 'tensor'}")
    codes = f"{load(draft, axes, draft.pick(*INTEGERS))[0]} % {size + draft.pick(0, 0, 3)}"
    table = Random((size,), draft.pick(F32, BF16), draft.rng.randrange(2**30), draw_view(draft))
    return f"{draft.declare('table', table)}{'[:]' * is_tile}[{codes}]"


def leaf(draft, axes):
    if draft.chance(0.15):
        return draft.pick(_random, _look_up)(draft, axes)
    part, choice = part_of(draft, axes), draft.rng.random()
    known = [name for name, own in draft.values.items() if set(own) <= set(axes)]
    if choice < 0.2 and known:
        return spread(name := draft.pick(*known), draft.values[name], axes)
    if choice < 0.35 or draft.chance(0.5, "captures") or draft.chance(0.25, "extremes"):
        return scalar(draft)
    if choice < 0.4 and len(axes) == 2:
        return unit(draft, axes, draw_format(draft))
    if choice < 0.5:
        return small_integers(draft, axes)
    if part in draft.grid and len(part) == 1 and draft.chance(0.2, "extremes"):
        return spread(_far_positions(draft, part), part, axes)
    return spread(unit(draft, part), part, axes)


def around(draft, text, axes, steps=None):
    """An expression that has `text` in it, which has all of `axes`."""
    while draft.chance(0.55 if any(map(draft.length, axes)) else 0.25, "rearrangements"):
        text = rearranged(draft, text, axes)
    for _ in range(draft.pick(0, 0, 1, 1, 2, 3) + ("captures" in draft.features) if steps is None else steps):
        if draft.chance(0.15):
            draft.note(name := draft.pick(*FUNCTIONS))
            text = f"({FUNCTIONS[name].format(text)})"
        elif draft.chance(0.3):
            text = f"({draft.pick(*UNARY).format(text)})"
        elif draft.chance(0.1):
            text = f"tw.where({mask(draft, axes)}, {text}, {leaf(draft, axes)})"
        elif draft.chance(0.1, "dtypes"):
            text = f"({text}).to({draft.pick(*FP8)})"
        elif axes == draft.grid == "mn" and draft.chance(0.15, "formats"):
            if take_blocks(draft, blocked_axes(form := draw_format(draft), axes, -1)):
                draft.note("conversion to a format")
                text = f"({text}).to({name_of(form)})"
        else:
            text = draft.pick(*BINARY).format(*draft.rng.sample((text, leaf(draft, axes)), 2))
    return text


# Operands of products


def operand_kinds(draft):
    if draft.chance(0.75, "dtypes"):
        return draft.rng.sample((draft.pick(*DTYPES), draft.pick(*DTYPES, BF16, BF16, F16)), 2)
    if draft.chance(0.25):
        return [draw_format(draft) if draft.chance(0.5) else draft.pick(F32, F16, BF16, *FP8) for _ in range(2)]
    nvfp4, half, same = tw.NVFP4, draft.pick(BF16, F16), draft.pick(*FORMATS.values(), *FP8)
    pairs = {(half, half): 8, (nvfp4, nvfp4): 5, (half, nvfp4): 2, (nvfp4, half): 2, (BF16, F16): 1}
    return draft.weighted({(same, same): 3} | pairs)


def operand(draft, axes, kind, *, is_unit=False):
    """A float tile such as a product takes, and the exponent of its typical value."""
    if is_bounded_by_row(draft) and draft.rows not in axes and "non-finite" in draft.features:
        with draft.without("non-finite"):  # other rows may multiply it by zero
            return operand(draft, axes, kind, is_unit=is_unit)
    role, masks_role = ("operand", "mask") if draft.has_matrices else ("input", "input")
    place, exponent = load(draft, axes, kind, role=role, is_unit=is_unit)
    text, half = str(place), draft.pick(BF16, F16)
    draft.operands.append(place.name)
    if exponent and (is_unit or (kind in (I32, I64) and draft.chance(0.5))):
        text, exponent = scaled(text, -exponent), 0
    half = half if exponent < 10 else BF16
    if kind in (*INTEGERS, BOOL) or draft.chance(0.1, "dtypes"):
        text = f"{text}.to({draft.pick(half, half, half, F32, *[draft.pick(*FP8)] * (exponent < 8))})"
    if draft.chance(0.5, "dtypes"):
        text = f"tw.where({mask(draft, axes, masks_role)}, {text}, 0){f'.to({half})' * draft.chance(0.85)}"
    elif draft.chance(0.12):
        other = spread(str(load(draft, part := part_of(draft, axes))[0]), part, axes)
        text = draft.pick(f"({text} * {other})", f"tw.maximum({text}, {other})", f"abs({text} + {other})")
        text += f".to({half})" * draft.chance(0.7)
    if not exponent and draft.chance(0.2, "rearrangements"):
        draft.note(*["rearranged operand"] * draft.has_matrices)
        text = f"{rearranged(draft, text, axes)}.to({half})"
    return text, exponent
