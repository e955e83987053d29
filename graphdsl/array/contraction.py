"""Sums of products over named or numbered axes, all by way of `matmul`."""

import itertools
import math
import re
import string
from collections import Counter
from collections.abc import Sequence
from typing import Self, TypeAlias

import numpy as np

from graphdsl.array import reductions
from graphdsl.array.builders import build, common
from graphdsl.array.casts import astype
from graphdsl.array.complex_numbers import conjugated
from graphdsl.array.joins import some
from graphdsl.array.promotion import wide_call, widened
from graphdsl.array.ranges import arange
from graphdsl.array.reshapes import broadcast_to, moveaxis, reshape, transpose
from graphdsl.ir.locations import validation_error
from graphdsl.ir.nodes import Operand, Output
from graphdsl.ir.opdef.constraints import (
    Axis,
    Fault,
    axes_of,
    axis_of,
    broadcast_axes,
    same_dtype,
    same_size,
)
from graphdsl.ir.opdef.fields import Input, Inputs, IntsAttr, result
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.opdef.samples import Gen
from graphdsl.ir.scope import Scope
from graphdsl.ir.types.dtypes import NUMERIC, Array
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes.dims import Size, broadcast_size, product

Labels: TypeAlias = list[str | int]
"""A label for each axis: a letter, or a number for an axis that has none."""

_TERM = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")


class _Contraction(Op, family=True):
    """Base of ops that label each axis, and sum products over the labels the result lacks."""

    def labels(self) -> tuple[list[Labels], Labels]:
        raise NotImplementedError

    def factors(self) -> Sequence[Output]:
        return self.op.inputs

    def sizes(self) -> dict[str | int, Size]:
        uses: dict[str | int, list[Axis]] = {}
        for x, labels in zip(self.op.inputs, self.labels()[0], strict=True):
            for axis, label in enumerate(labels):
                if (first := labels.index(label)) != axis:
                    same_size((x, first), (x, axis), f"the axes that are both called {label}")
                uses.setdefault(label, []).append((x, axis))
        return {label: broadcast_axes(*axes) for label, axes in uses.items()}

    def infer(self) -> TensorType:
        dtype, sizes = same_dtype(NUMERIC, some(self.op.inputs), *self.op.inputs), self.sizes()
        return TensorType(dtype, [sizes[label] for label in self.labels()[1]])

    def expand(self, scope: Scope) -> Output:
        (inputs, output), dtype = self.labels(), self.op.inputs[0].dtype
        operands = self.factors() if len(inputs) == 2 else map(widened, self.factors())
        terms = [_without_repeats(x, labels) for x, labels in zip(operands, inputs, strict=True)]
        # To choose the order of the products, a symbolic size is guessed to be 128.
        lengths = {label: n if isinstance(n, int) else 128 for label, n in self.sizes().items()}

        def needed_beyond(pair: tuple[int, int]) -> set[str | int]:
            return {*output}.union(*(term[1] for i, term in enumerate(terms) if i not in pair))

        def result_size(pair: tuple[int, int]) -> int:
            kept = {*terms[pair[0]][1], *terms[pair[1]][1]} & needed_beyond(pair)
            return math.prod(lengths[label] for label in kept)

        while len(terms) > 1:
            pair = min(itertools.combinations(range(len(terms)), 2), key=result_size)
            terms[pair[0]] = _multiplied(*terms[pair[0]], *terms[pair[1]], needed_beyond(pair))
            del terms[pair[1]]
        x, labels = terms[0]
        x, labels = _summed(x, labels, {*output})
        return astype(transpose(x, [labels.index(label) for label in output]), dtype)


def _without_repeats(x: Output, labels: Labels) -> tuple[Output, Labels]:
    """Takes the diagonal over the axes that share a label, so that each label occurs once."""
    for label, count in Counter(labels).items():
        if count > 1:
            axes = [axis for axis, other in enumerate(labels) if other == label]
            x = moveaxis(x, axes, range(count))[(arange(x.shape[axes[0]]),) * count]
            labels = [label, *(other for other in labels if other != label)]
    return x, labels


def _summed(x: Output, labels: Labels, needed: set[str | int]) -> tuple[Output, Labels]:
    """Sums over the axes whose labels are not `needed`, and returns the labels that are left."""
    axes = [axis for axis, label in enumerate(labels) if label not in needed]
    total = reductions.sum(x, axis=axes, dtype=x.dtype) if axes else x
    return total, [label for label in labels if label in needed]


def _multiplied(
    x: Output, left: Labels, y: Output, right: Labels, needed: set[str | int]
) -> tuple[Output, Labels]:
    """Contracts two labelled operands by one batched `matmul`, and returns the result's labels."""
    (x, left), (y, right) = _summed(x, left, needed | {*right}), _summed(y, right, needed | {*left})
    batch = [label for label in left if label in right and label in needed]
    inner = [label for label in left if label in right and label not in needed]
    rows, columns = [a for a in left if a not in right], [a for a in right if a not in left]
    sizes = dict(zip(left + right, x.shape + y.shape, strict=True))
    sizes |= {a: broadcast_size(x.shape[left.index(a)], sizes[a]) for a in batch + inner}

    def matrices(z: Output, labels: Labels, *groups: Labels) -> Output:
        order = [label for group in (batch, *groups) for label in group]
        z = broadcast_to(transpose(z, [labels.index(a) for a in order]), [sizes[a] for a in order])
        return reshape(
            z, [*z.shape[: len(batch)], *(product(*(sizes[a] for a in g)) for g in groups)]
        )

    labels = batch + rows + columns
    products = matrices(x, left, rows, inner) @ matrices(y, right, inner, columns)
    return reshape(products, [sizes[label] for label in labels]), labels


class Einsum(_Contraction):
    """Sums products of `operands` over the axes whose letters `equation` leaves out of the result.

    The equation may have `...`, a letter repeated within one term, and no `->`, as in `gd.einsum`.
    """

    operands: Inputs
    equation: str
    y: Output = result()

    def labels(self) -> tuple[list[Labels], Labels]:
        given, arrow, wanted = self.equation.replace(" ", "").partition("->")
        terms = given.split(",")
        if len(terms) != len(self.operands):
            raise Fault(f"the equation has {len(terms)} terms for {len(self.operands)} operands")
        inputs = []
        for term, x in zip(terms, self.operands, strict=True):
            before, dots, after = _parsed(term)
            spare = len(x.shape) - len(before + after)
            if spare < 0 or (spare and not dots):
                raise Fault(f"the term {term!r} does not name the axes of {x.type}")
            inputs.append([*before, *range(-spare, 0), *after])
        counts = Counter(label for labels in inputs for label in labels)
        unnamed = sorted(label for label in counts if isinstance(label, int))
        once = sorted(label for label, n in counts.items() if isinstance(label, str) and n == 1)
        before, dots, after = _parsed(wanted) if arrow else ("", "...", "".join(once))
        if unnamed and not dots:
            raise Fault("the operands have axes under '...', so the result needs '...' too")
        for letter in before + after:
            if letter not in counts or (before + after).count(letter) > 1:
                raise Fault(f"{letter!r} must be in an operand, and in the result only once")
        return inputs, [*before, *unnamed, *after]

    def reference(self, operands: Sequence[Array]) -> Array:
        return wide_call(
            lambda *wide: np.einsum(self.equation, *wide, optimize=len(wide) > 2), *operands
        )

    @classmethod
    def sample(cls, g: Gen) -> Self:
        first = g.tensor(NUMERIC, max_rank=3, within=(-2, 2))
        dots = g.choice(["", "", "..."])
        batch = first.shape[: g.integer(0, len(first.shape))] if dots else ()
        sizes = dict(zip("ijk", first.shape[len(batch) :], strict=False))
        terms, operands = [dots + "".join(sizes)], [first]
        sizes |= {"a": g.size(), "B": g.size()}
        for _ in range(g.choice([1, 0, 2])):
            letters = [g.choice(list(sizes)) for _ in range(g.integer(0, 3))]
            shape = [*g.broadcastable(batch, grow=False), *g.alike([sizes[a] for a in letters])]
            terms.append(dots + "".join(letters))
            operands.append(g.tensor(first.dtype, shape, within=(-2, 2)))
        used = sorted(set("".join(terms)) & set(string.ascii_letters))
        kept = "".join(used[i] for i in g.permutation(len(used))[: g.integer(0, len(used))])
        return cls(operands, ",".join(terms) + g.choice([f"->{dots}{kept}", f"->{kept}{dots}", ""]))


def _parsed(term: str) -> tuple[str, str, str]:
    if not (match := _TERM.fullmatch(term)):
        raise Fault(
            f"{term!r} is not a term of an equation: it has letters, and '...' at most once"
        )
    return match[1], match[2] or "", match[3]


class Tensordot(_Contraction):
    """Sums products over the axes `axes1` of `x1`, paired in order with `axes2` of `x2`.

    Paired axes must have equal sizes. The result has the other axes of `x1`, then those of `x2`.
    """

    x1: Input
    x2: Input
    axes1: IntsAttr
    axes2: IntsAttr
    y: Output = result()

    def labels(self) -> tuple[list[Labels], Labels]:
        first, second = axes_of(self.x1, self.axes1), axes_of(self.x2, self.axes2)
        if len(first) != len(second):
            raise Fault(f"{len(first)} axes of x1 cannot be paired with {len(second)} of x2")
        left: Labels = list(range(len(self.x1.shape)))
        right: Labels = [len(left) + axis for axis in range(len(self.x2.shape))]
        for a, b in zip(first, second, strict=True):
            right[b] = a
        return [left, right], [label for label in left + right if label not in first]

    def check(self) -> None:
        self.labels()
        for a, b in zip(self.axes1, self.axes2, strict=True):
            same_size((self.x1, a), (self.x2, b), "the sizes of paired axes")

    def reference(self, x1: Array, x2: Array) -> Array:
        return wide_call(np.tensordot, x1, x2, axes=(list(self.axes1), list(self.axes2)))

    @classmethod
    def sample(cls, g: Gen) -> Self:
        x1 = g.tensor(NUMERIC, max_rank=3, within=(-2, 2))
        axes = g.axes(x1)
        sizes = [*g.alike([x1.shape[axis] for axis in axes]), *g.shape(max_rank=1)]
        order = g.permutation(len(sizes))
        x2 = g.tensor(x1.dtype, [sizes[i] for i in order], within=(-2, 2))
        return cls(x1, x2, axes, [order.index(i) for i in range(len(axes))])


class Vecdot(_Contraction):
    """The dot product of the vectors along `axis` of each operand, with `x1` conjugated.

    The other axes broadcast.
    """

    x1: Input
    x2: Input
    axis: int = -1
    y: Output = result()

    def check(self) -> None:
        a, b = ((x, axis_of(x, self.axis)) for x in (self.x1, self.x2))
        same_size(a, b, "the lengths of the vectors")

    def labels(self) -> tuple[list[Labels], Labels]:
        def of(x: Output) -> Labels:
            others: Labels = list(range(1 - len(x.shape), 0))
            others.insert(axis_of(x, self.axis), "v")
            return others

        rank = max(len(self.x1.shape), len(self.x2.shape))
        return [of(self.x1), of(self.x2)], list(range(1 - rank, 0))

    def factors(self) -> Sequence[Output]:
        return conjugated(self.x1), self.x2

    def rank_of_axes(self) -> int | None:
        return self.x1.rank if self.x1.rank == self.x2.rank else None

    def reference(self, x1: Array, x2: Array) -> Array:
        return wide_call(np.vecdot, x1, x2, axis=self.axis)

    @classmethod
    def sample(cls, g: Gen) -> Self:
        x1 = g.tensor(NUMERIC, min_rank=1)
        axis = g.integer(-len(x1.shape), -1)
        shape = [*g.broadcastable(x1.shape[:axis]), *g.alike(x1.shape[axis:])]
        return cls(x1, g.tensor(x1.dtype, shape), axis)


def einsum(equation: str, /, *operands: Operand) -> Output:
    """Multiplies the operands and sums over axes, as an equation such as `"ij,jk->ik"` says.

    Each operand has a term with a letter for each axis, and letters missing after `->` are summed
    over. A letter repeated within a term takes a diagonal, and `...` stands for the remaining axes,
    which broadcast. Without `->`, the result has the `...` axes, then the letters that occur once,
    sorted. The operands are numbers, promoted to one dtype.

    >>> with gd.Eager():
    ...     gd.einsum("ij,j->i", [[1, 2], [3, 4]], [10, 1]).as_tensor()
    array([12, 34], dtype=int32)
    """
    return build(Einsum, common(Einsum, *operands), equation)


def tensordot(
    x1: Operand, x2: Operand, /, *, axes: int | tuple[Sequence[int], Sequence[int]] = 2
) -> Output:
    """Sums products over paired axes. The result has the other axes of `x1`, then those of `x2`.

    An integer `axes` pairs that many last axes of `x1` with the first axes of `x2`, and 0 gives the
    outer product. Two lists name the axes to pair in each operand. Paired axes must have equal
    sizes.
    """
    if isinstance(axes, int | np.integer) and axes >= 0:
        axes = (range(-axes, 0), range(axes))
    if not isinstance(axes, list | tuple) or len(axes) != 2:
        raise validation_error(
            f"axes is a count or two lists of axes, not {axes!r}", Tensordot.OP_NAME
        )
    x1, x2 = common(Tensordot, x1, x2)
    return build(Tensordot, x1, x2, *axes)


def vecdot(x1: Operand, x2: Operand, /, *, axis: int = -1) -> Output:
    """The dot products of the vectors along `axis` of `x1` and `x2`. The result lacks that axis.

    The vectors must have equal lengths, and the other axes broadcast. A complex `x1` is conjugated.
    """
    x1, x2 = common(Vecdot, x1, x2)
    return build(Vecdot, x1, x2, axis)
