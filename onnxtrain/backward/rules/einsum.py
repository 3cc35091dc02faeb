"""Einsum, as sums and matrix products. These run several times faster than onnxruntime's Einsum."""

import functools
import operator
from dataclasses import dataclass

from onnxtrain.backward.registry import decomposition
from onnxtrain.backward.rules.gathering import along, counting
from onnxtrain.graph import Builder, Op, Value
from onnxtrain.graph.shapes import spell_out


@dataclass
class _Term:
    """A tensor with a letter for each axis."""

    value: Value
    letters: str

    def sizes(self, g: Builder, letters: str) -> list[Value]:
        return [g.sizes([g.dim(self.value, self.letters.index(c))]) for c in letters]

    def ordered(self, g: Builder, letters: str) -> Value:
        if letters == self.letters:
            return self.value
        return g.Transpose(self.value, perm=[self.letters.index(c) for c in letters])


@decomposition("Einsum")
def _einsum(g: Builder, op: Op) -> Value:
    spelled, result = spell_out(op)
    terms = [_Term(x, letters) for x, letters in zip(op.inputs, spelled, strict=True)]
    total = _reduce(g, terms[0], "".join([*spelled[1:], result]))
    for index, term in enumerate(terms[1:], start=1):
        later = "".join([*spelled[index + 1 :], result])
        total = _contract(g, total, _reduce(g, term, total.letters + later), later)
    return total.ordered(g, result)


def _reduce(g: Builder, term: _Term, needed: str) -> _Term:
    """Take the diagonal of each repeated letter, and sum over the letters that are not needed."""
    x, letters = term.value, term.letters
    for axis, letter in enumerate(letters):
        if letter in letters[:axis]:
            pair = (along(g, counting(g, x, i), i, x.rank) for i in (letters.index(letter), axis))
            x = g.Where(g.Equal(*pair), x, 0)
    gone = [axis for axis, c in enumerate(letters) if c not in needed or c in letters[:axis]]
    return _Term(g.sum(x, gone), "".join(c for axis, c in enumerate(letters) if axis not in gone))


def _contract(g: Builder, a: _Term, b: _Term, needed: str) -> _Term:
    """Multiply two terms, and sum over the letters that they share and that are not needed."""
    batch = "".join(c for c in a.letters if c in b.letters and c in needed)
    inner = "".join(c for c in a.letters if c in b.letters and c not in needed)
    rows = "".join(c for c in a.letters if c not in b.letters)
    columns = "".join(c for c in b.letters if c not in a.letters)
    # MatMul broadcasts the batch axes, but not the inner ones.
    pairs = zip(a.sizes(g, inner), b.sizes(g, inner), strict=True)
    depth = [m if m is n else g.Where(g.Equal(m, 1), n, m) for m, n in pairs]

    def matrices(term: _Term, letters: str, *groups: list[Value]) -> Value:
        lead = term.sizes(g, batch)
        x = term.ordered(g, batch + letters)
        if inner:
            x = g.Expand(x, g.sizes([*lead, *groups[0], *groups[1]]))
        merged = (functools.reduce(operator.mul, group, 1) for group in groups)
        return g.Reshape(x, g.sizes([*lead, *merged]), allowzero=1)

    height, width = a.sizes(g, rows), b.sizes(g, columns)
    y = matrices(a, rows + inner, height, depth) @ matrices(b, inner + columns, depth, width)
    shape = g.sizes([*(g.dim(y, axis) for axis in range(len(batch))), *height, *width])
    return _Term(g.Reshape(y, shape, allowzero=1), batch + rows + columns)
