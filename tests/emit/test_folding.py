"""Folding shortens lines and changes nothing else. Python's parser is the judge."""

import ast
import random

import pytest

from tilewright.emit.folding import WIDTH, fold

ATOMS = "alpha", "a_longer_name[i : i + 4]", "-1", '"a, (b # c"', "Float32(1e+38)", "pairs[(i // 2) % 2]"
OPERATORS = "+", "-", "*", "//", "%", "<<", ">>", "&", "|", "^", "<", "=="
STATEMENTS = (
    "x = {}",
    "x[{}] = 0",
    "x, y = call({})",
    "return {}",
    "if {}:\n        pass",
    "for i in cutlass.range({}, unroll=1):\n        pass",
    "x = [{} for i in range(4)]",
    "x = {}  # a remark, (with = and + in it",
)


def expression(rng, depth):
    if not depth:
        return rng.choice(ATOMS)
    parts = [expression(rng, rng.randrange(depth)) for _ in range(rng.randint(2, 5))]
    chain = parts[0] + "".join(f" {rng.choice(OPERATORS)} {part}" for part in parts[1:])
    return rng.choice([chain, f"({chain})", f"call({', '.join(parts)})"])


@pytest.mark.parametrize("statement", STATEMENTS)
def test_python_means_the_same(statement):
    rng, changed = random.Random(0), 0
    for _ in range(100):
        text = f"def f():\n    {statement.format(expression(rng, 4))}"
        folded = fold(text, "#")
        assert ast.dump(ast.parse(folded)) == ast.dump(ast.parse(text))
        assert max(map(len, folded.splitlines())) <= WIDTH
        changed += folded != text
    assert changed > 50


@pytest.mark.parametrize("statement", ["text = {}", "ptx({}, a, b)"])
def test_a_long_string_keeps_its_value(statement):
    text = statement.format('"' + "mov.b32 a,  $1; " * 20 + '"')
    assert ast.dump(ast.parse(folded := fold(text, "#"))) == ast.dump(ast.parse(text))
    assert max(map(len, folded.splitlines())) <= WIDTH


def test_ptx_within_triple_quotes_breaks_only_between_its_instructions():
    text = '# Quotes in a comment: """\ntext = """{\n' + "add.s32 a, (b + c), 1; " * 20 + '\n}"""'
    lines = fold(text, "#").splitlines()
    assert " ".join(lines).split() == text.split()
    assert all(line.strip().endswith(";") and len(line) <= WIDTH for line in lines[2:-1])


def test_cpp_declarations_that_share_a_line_get_no_brackets():
    text = f"unsigned even = {'a + ' * 16}(b | c), odd = {'a + ' * 16}(d | e);"
    assert "".join(fold(text, "//").split()) == "".join(text.split())


def test_a_long_comment_stays_a_comment():
    lines = fold("    // " + "word " * 60, "//").splitlines()
    assert all(line.startswith("    // ") and len(line) <= WIDTH for line in lines)
    assert " ".join(lines).count("word") == 60
