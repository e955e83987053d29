"""What passes most often look for: the common ops, and expressions that invite algebra."""

from collections.abc import Callable
from typing import Any

from graphdsl import ops as o
from graphdsl._namespace import exp, log, sqrt, square
from graphdsl.ir.nodes import Output
from graphdsl.ir.opdef.op import Op

COMMON: dict[type[Op], int] = {
    o.Add: 8, o.Subtract: 5, o.Multiply: 8, o.Divide: 4, o.Maximum: 2, o.Minimum: 1, o.Pow: 1,
    o.Negative: 3, o.Abs: 1, o.Exp: 1, o.Log: 1, o.Sqrt: 1, o.Square: 1, o.Reciprocal: 1,
    o.Tanh: 1, o.Relu: 1, o.Identity: 2, o.Less: 1, o.Equal: 1, o.Where: 1,
    o.Transpose: 6, o.Reshape: 4, o.Cast: 4, o.BroadcastTo: 1, o.Concat: 1, o.Slice: 1,
    o.Sum: 2, o.Mean: 1, o.Max: 1, o.MatMul: 2, o.RandomUniform: 2,
    o.CheckNumerics: 4, o.Assert: 2, o.EnsureShape: 1,
    o.Cond: 2, o.While: 1, o.Scan: 1, o.Call: 2,
    o.ReadVariable: 4, o.Assign: 3, o.AssignAdd: 6,
}  # fmt: skip
"""How often each of these ops is drawn."""

OPPOSITES: list[tuple[type[Op], type[Op]]] = [
    (o.Add, o.Subtract), (o.Multiply, o.Divide), (o.Exp, o.Log), (o.Square, o.Sqrt),
    (o.Maximum, o.Minimum), (o.AssignAdd, o.ReadVariable), (o.Assign, o.ReadVariable),
]  # fmt: skip
"""One of a pair is often drawn straight after the other."""

IDIOMS: list[tuple[set[type[Op]], Callable[[Any, Callable[[], Any]], Output]]] = [
    ({o.Add}, lambda x, other: x + 0),
    ({o.Add}, lambda x, other: 0 + x),
    ({o.Add}, lambda x, other: (x + 1) + other()),
    ({o.Subtract}, lambda x, other: x - 0),
    ({o.Subtract}, lambda x, other: 0 - x),
    ({o.Subtract}, lambda x, other: x - x),
    ({o.Multiply}, lambda x, other: x * 0),
    ({o.Multiply}, lambda x, other: x * 1),
    ({o.Multiply}, lambda x, other: x * -1),
    ({o.Divide}, lambda x, other: x / 1),
    ({o.Divide}, lambda x, other: x / 3),
    ({o.Divide}, lambda x, other: x / x),
    ({o.Add, o.Subtract}, lambda x, other: (x + (y := other())) - y),
    ({o.Add, o.Multiply}, lambda x, other: x * other() + x * other()),
    ({o.Multiply, o.Divide}, lambda x, other: (x * (y := other())) / y),
    ({o.Multiply, o.Divide}, lambda x, other: (x / (y := other())) * y),
    ({o.Exp, o.Log}, lambda x, other: exp(log(x))),
    ({o.Sqrt, o.Square}, lambda x, other: sqrt(square(x))),
]
"""Expressions in a float `x`, each after the ops that it uses. `other` gives a second operand.

Drawn op by op, any one of these would come up too seldom.
"""
