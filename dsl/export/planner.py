"""Prints, for one variant, the Python that checks a call against it and lists its launch's values. See `host`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tilewright.core.dtypes import BOOL, F32
from tilewright.core.index import Call, Const, Expr, Sum, Var, known
from tilewright.emit.names import Names
from tilewright.export import host
from tilewright.export.variants import Variant
from tilewright.ir.tensors import Plane, Tensor
from tilewright.ir.thread import PROCESSORS
from tilewright.language.binding import Constant, Parameters, Tensors

_OPERATORS = {"mul": "*", "floordiv": "//", "mod": "%", "xor": "^", "lt": "<", "le": "<=", "eq": "==", "and": "&"}
Spell = Callable[[Any], str]


@dataclass
class Planner:
    parameters: list[str]
    classes: list[str]
    requirements: list[str]  # the arguments of `host.require`
    limits: list[str]  # and of `host.at_most`
    values: list[str]
    blocks: list[str]
    apart: list[tuple[list[str], list[str]]]


def print_planner(variant: Variant, passed: list[Var], taken: set[str], constant: Spell, takes: Spell) -> Planner:
    """`constant` spells a value, and `takes` gives a name to the text of a `host.Takes`."""
    binding, program, module = variant.binding, variant.program, variant.module
    texts = {PROCESSORS: "processors"}
    written, storages = set(program.written_pointers), dict[Var, int]()

    def tensor(own: Tensor, value: object, text: str) -> str:
        texts.update({var: f"{text}.shape[{d}]" for d, var in enumerate(own.shape) if isinstance(var, Var)})
        planes = {"data": own.data, "scales": own.scales, "global_scale": own.global_scale}
        numbers = {"amax": own.amax and own.amax.data, "seed": own.seed and own.seed.data}
        zeros = {} if isinstance(own.zeros, int) else {"zeros": own.zeros}
        memories = []
        for field, plane in {**planes, **numbers, **zeros}.items():
            if isinstance(plane, Var):
                texts[plane] = f"{text}.{field}"
            elif plane:
                texts[plane.pointer] = f"{text}.{field}"
                strides = {x: d for d, x in enumerate(plane.strides) if isinstance(x, Var)}
                texts.update({x: f"{text}.{field}.strides[{d}]" for x, d in strides.items()})
                storages[plane.pointer] = own.storage if plane in own.stored_planes else binding.number_storage
                memories.append(f'        "{field}": {_memory(plane, plane.pointer in written)},\n')
        kind, multiples = host.GivenTensor("", value, []).kind, tuple(extent.multiple for extent in own.shape)
        return takes(f"Takes(\n    {kind!r},\n    {multiples},\n    {{\n{''.join(memories)}    }},\n)")

    # Constants are spelled first, so that no parameter takes a name that they use.
    constants = {key: constant(binding.arguments[key]) for key, x in binding.classes.items() if isinstance(x, Constant)}
    names, tensors = Names(taken, leaks=False), iter(program.tensors)
    signature = Parameters(variant.kernel.__wrapped__)
    parameters, classes, scalars = [names.give(name, name) for name in binding.arguments], [], []
    for (name, value), text, role in zip(binding.arguments.items(), parameters, signature.roles, strict=True):
        match binding.classes[name]:
            case Constant():
                classes.append(f"Constant({constants[name]})")
            case Tensors(items, True):
                own = [tensor(next(tensors), value[i], f"{text}[{i}]") for i in range(len(items))]
                classes.append(f"[{', '.join(own)}]")
            case Tensors():
                classes.append(tensor(next(tensors), value, text))
            case dtype if dtype == F32:
                classes.append("numbers.Real" if isinstance(signature.number(name, role, 0), float) else "float")
                scalars.append(f"float({text})")
            case dtype if dtype == BOOL:
                classes.append("numbers.Integral" if role else "bool")
                scalars.append(f"int(bool({text}))")
            case _:
                classes.append("numbers.Integral")
                scalars.append(f"int({text})")
    texts.update(zip([var for var in program.parameters if var not in texts], scalars, strict=True))
    texts.update({space.pointer: f"Workspace({_python(space.nbytes, texts)})" for space in module.workspaces})

    requirements = [
        f"{texts[var]} == {value}, {f'{texts[var]} is {{}}, not {value}.'!r}, {texts[var]}"
        for var, value in program.constants.items()
    ]
    for needed in program.requirements:
        holds, *values = (_python(x, texts) for x in (needed.holds, *needed.values))
        requirements.append(", ".join([holds, repr(needed.fact), *values]))
    limits = [
        ", ".join([str(limit.most), repr(limit.fact), *(_python(count, texts) for count in limit.counts)])
        for limit in variant.limits
    ]
    apart = []
    for storage in sorted({storages[var] for var in written}):
        outputs = [texts[var] for var, held in storages.items() if held == storage and var in written]
        apart.append((outputs, [texts[var] for var, held in storages.items() if held != storage]))
    blocks = [_python(function.blocks, texts) for function in module.functions]
    return Planner(parameters, classes, requirements, limits, [texts[var] for var in passed], blocks, apart)


def _memory(plane: Plane, is_written: bool) -> str:
    """A regular plane has a stride of zero only where it is known to. One that is written never has."""

    def legal(stride: Expr) -> str:
        if isinstance(stride, Const):
            return str(stride.value)
        least = stride.multiple if stride.high and (plane.regular or is_written) else 0
        is_power = stride.high > 1024 and stride.high.bit_count() == 1
        stop = f"2**{stride.high.bit_length() - 1} + 1" if is_power else stride.high + 1
        return f"range({least}, {stop}, {stride.multiple})"

    strides = ", ".join(map(legal, plane.strides)) + "," * (len(plane.strides) == 1)
    empty = "" if plane.regular else ", may_be_empty=True"
    return f"Memory({plane.pointer.multiple}, {plane.granules}, ({strides}){empty})"


def _python(value: Expr, texts: dict[Var, str], bracket: bool = False) -> str:
    """What `index.evaluate` computes."""
    if isinstance(value, Var):
        return texts[value]
    if isinstance(value, Const):
        text, bracket = repr(value.value), bracket and (known(value) or 0) < 0
    elif isinstance(value, Sum):
        terms = [f"{c} * " * (c != 1) + _python(term, texts, True) for term, c in value.terms.items()]
        text = " + ".join(terms + [str(value.constant)] * bool(value.constant))
    else:
        assert isinstance(value, Call)
        if value.function in ("to_i32", "to_i64"):
            return _python(value.args[0], texts, bracket)
        if value.function in ("min", "max"):
            return f"{value.function}({', '.join(_python(arg, texts) for arg in value.args)})"
        form = "{1} if {0} else {2}" if value.function == "select" else f"{{}} {_OPERATORS[value.function]} {{}}"
        text = form.format(*(_python(arg, texts, True) for arg in value.args))
    return f"({text})" if bracket else text
