"""The chain of elementwise ops that the building benchmarks share."""

from typing import Any

import graphdsl as gd

SHAPE = (8, 16)


def chain(tanh: Any, x: Any, scale: Any, shift: Any, ops: int) -> Any:
    for _ in range(ops // 4):
        x = tanh(x * scale + shift) - x
    return x


def to_stablehlo(ops: int, literals: bool = False) -> str:
    """Builds, validates and emits. With `literals`, half the ops have a Python float operand."""
    with gd.Graph() as graph:
        inputs = [gd.placeholder(gd.float32, ("batch", SHAPE[1])) for _ in range(3)]
        y = chain(gd.tanh, inputs[0], *((0.5, 0.1) if literals else inputs[1:]), ops)
    gd.validate(graph)
    return gd.to_stablehlo(inputs, [y], {"batch": SHAPE[0]})
