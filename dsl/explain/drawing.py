"""Draws the first rows and columns of a layout as SVG.

In registers, a cell is an element: it is coloured by its lane, and reads warp.lane above its register. In shared
memory, a cell is a run of up to 16 bytes: it reads its address, and is coloured by its place in a round of 32 banks. So
eight cells of different colours can be read without a conflict.
"""

import colorsys
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple
from xml.etree import ElementTree

from tilewright.core.index import expr
from tilewright.core.layouts import BIT, LANE, REG, WARP, Layout, SharedLayout

_MOST_CELLS = 32  # along each axis
_WIDTH, _HEIGHT, _LEFT, _TOP = 40, 26, 56, 76
_CHUNK_BYTES, _CHUNKS_A_ROUND = 16, 8  # of the banks

_At = dict[Any, int]
_Cell = Callable[[_At], tuple[float, list[str]]]  # its hue, and its lines


class _Side(NamedTuple):
    axis: Any
    positions: range


def draw(title: str, layout: Layout | SharedLayout) -> str:
    own = layout.bits if isinstance(layout, SharedLayout) else layout
    # The columns are the axis along which a thread's elements, or the bytes, first advance.
    first = (own.of(REG) or own.digits)[0]
    steps = {axis: own.along(axis)[0].weight for axis in own.axes}
    if isinstance(layout, SharedLayout):
        steps[first.axis] *= min(first.extent, max(1, 8 * _CHUNK_BYTES // first.stride))
        cell, legend = _in_memory(layout), "address in bytes, coloured by bank"
    else:
        cell, legend = _in_registers(layout), "warp.lane over register, coloured by lane"
    axes = sorted(own.axes, key=lambda x: x != first.axis)
    across, down, *others = [*(_Side(x, range(0, own.span(x), steps[x])) for x in axes), _Side("", range(1))]
    if others[1:] or max(len(across.positions), len(down.positions)) > _MOST_CELLS:
        legend += "; the first corner only"
    columns, rows = across.positions[:_MOST_CELLS], down.positions[:_MOST_CELLS]
    width = max(_LEFT + _WIDTH * len(columns) + 8, 7 * max(len(str(layout)), len(title + legend)) + 32)
    size = {"width": str(width), "height": str(_TOP + _HEIGHT * len(rows) + 8)}
    svg = ElementTree.Element("svg", {"xmlns": "http://www.w3.org/2000/svg", "font-family": "monospace", **size})
    _add(svg, "rect", fill="white", **size)
    for y, text in (18, f"{title}: {legend}"), (36, str(layout)):
        _add(svg, "text", text, x=8, y=y, font_size=11)
    grid = _add(svg, "g", font_size=9, text_anchor="middle")
    _add(grid, "text", f"{down.axis} \\ {across.axis}", x=_LEFT // 2, y=_TOP - 6)
    for j, column in enumerate(columns):
        _add(grid, "text", str(column), x=_LEFT + _WIDTH * j + _WIDTH // 2, y=_TOP - 6)
    for i, row in enumerate(rows):
        _add(grid, "text", str(row), x=_LEFT // 2, y=_TOP + _HEIGHT * i + 16)
    for (i, row), (j, column) in itertools.product(enumerate(rows), enumerate(columns)):
        hue, lines = cell({down.axis: row, across.axis: column})
        box = _add(grid, "g", transform=f"translate({_LEFT + _WIDTH * j} {_TOP + _HEIGHT * i})")
        colour = bytes(int(255 * x) for x in colorsys.hls_to_rgb(hue, 0.82, 0.75)).hex()
        _add(box, "rect", width=_WIDTH, height=_HEIGHT, fill=f"#{colour}", stroke="white")
        for number, text in enumerate(lines):
            _add(box, "text", text, x=_WIDTH // 2, y=21 - 5 * len(lines) + 10 * number)
    return ElementTree.tostring(svg, "unicode")


def _in_registers(layout: Layout) -> _Cell:
    def cell(at: _At) -> tuple[float, list[str]]:
        warp, lane, register = (_index(layout, unit, at) for unit in (WARP, LANE, REG))
        return lane * 0.382 % 1, [f"{warp}.{lane}", f"r{register}"]  # the golden angle keeps neighbours apart

    return cell


def _in_memory(layout: SharedLayout) -> _Cell:
    def cell(at: _At) -> tuple[float, list[str]]:
        address = layout.placed(_index(layout.bits, BIT, at) // 8)
        return address // _CHUNK_BYTES % _CHUNKS_A_ROUND / _CHUNKS_A_ROUND, [str(address)]

    return cell


def _index(layout: Layout, unit: str, at: _At) -> int:
    return layout.index(unit, {axis: expr(position) for axis, position in at.items()}).low


def _add(parent: ElementTree.Element, tag: str, text: str = "", **attributes: object) -> ElementTree.Element:
    element = ElementTree.SubElement(parent, tag, {name.replace("_", "-"): str(x) for name, x in attributes.items()})
    element.text = text
    return element
