"""Reads XLA's optimised program, to find the ops that each of its kernels works for."""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence

import attrs

_COMPUTATION = re.compile(r"(?:ENTRY )?%(\S+) \(.*\{")
_INSTRUCTION = re.compile(r" +(?:ROOT )?%(\S+) = (.*?) ([a-z][a-z\-]*)\((.*)")
_OP_NAME = re.compile(r'op_name="([^"]*)"')
_CALLED = re.compile(r"\bcalls=%([\w.\-]+)|^call .*\bto_apply=%([\w.\-]+)")
_REFERENCE = re.compile(r"%([\w.\-]+)")
_SIZES = re.compile(r"\[([\d,]*)\]")
_FREE = {"bitcast", "broadcast", "constant", "get-tuple-element", "parameter", "reshape", "tuple"}
_PRODUCTS = {"convolution", "dot"}
_CONTAINERS = {"call", "conditional", "while"}


@attrs.frozen
class Kernel:
    shares: Mapping[str, float]
    """The part of its time that goes to each op."""
    is_container: bool
    """Whether it may run other kernels, as a loop does."""
    has_product: bool = False


@attrs.frozen
class _Instruction:
    name: str
    opcode: str
    elements: int
    operands: Sequence[str]
    ops: Sequence[str]
    called: str | None


def kernels_of(hlo: str, op_names: Sequence[str]) -> dict[str, Kernel]:
    """A kernel for each instruction of `hlo`, which XLA made of a module with these ops."""
    computations = _parsed(hlo, set(op_names))
    everything = {each.name: each for body in computations.values() for each in body}
    weights = {name: _weights(each, computations, everything) for name, each in everything.items()}
    # What XLA adds, such as a copy or a reduction's first stage, goes to a reader or else a source.
    for each in reversed(everything.values()):
        for operand in each.operands if each.opcode != "tuple" else ():
            if operand in weights and not weights[operand]:
                weights[operand] = weights[each.name]
    last = Counter(op_names[-1:])
    for name, each in everything.items():
        sources = (weights.get(operand) for operand in each.operands)
        weights[name] = weights[name] or next(filter(None, sources), last)
    return {
        name: Kernel(
            {op: weight / weights[name].total() for op, weight in weights[name].items()},
            each.opcode in _CONTAINERS,
            any(part.opcode in _PRODUCTS for part in _inside(each, computations)),
        )
        for name, each in everything.items()
    }


def _weights(
    kernel: _Instruction,
    computations: Mapping[str, Sequence[_Instruction]],
    everything: Mapping[str, _Instruction],
) -> Counter[str]:
    """How many elements the kernel goes through for each op. A product dwarfs what is around it."""
    parts = [each for each in _inside(kernel, computations) if each.opcode not in _FREE]
    parts = [each for each in parts if each.opcode in _PRODUCTS and each.ops] or parts
    found: Counter[str] = Counter()
    for each in parts:
        read = each.operands[:1] if each.opcode.startswith("reduce") else ()
        elements = max([1, each.elements, *(everything[name].elements for name in read)])
        found.update(dict.fromkeys(each.ops, elements))
    return found or Counter(kernel.ops)


def _inside(
    kernel: _Instruction, computations: Mapping[str, Sequence[_Instruction]]
) -> Iterator[_Instruction]:
    if kernel.called is None:
        yield kernel
    for each in computations.get(kernel.called or "", ()):
        yield from _inside(each, computations)


def _parsed(hlo: str, known: Collection[str]) -> dict[str, list[_Instruction]]:
    found: dict[str, list[_Instruction]] = {}
    body: list[_Instruction] = []
    for line in hlo.splitlines():
        if heading := _COMPUTATION.fullmatch(line):
            body = found[heading[1]] = []
        elif parts := _INSTRUCTION.match(line):
            name, type_, opcode, rest = parts.groups()
            sizes, called = _SIZES.search(type_), _CALLED.search(f"{opcode} {rest}")
            paths = (path for names in _OP_NAME.findall(rest) for path in names.split(";"))
            body.append(
                _Instruction(
                    name,
                    opcode,
                    math.prod(map(int, sizes[1].split(","))) if sizes and sizes[1] else 1,
                    _REFERENCE.findall(rest.partition(")")[0]),
                    [op for path in paths if (op := _op_in(path, known))],
                    called and (called[1] or called[2]),
                )
            )
    return found


def _op_in(path: str, known: Collection[str]) -> str | None:
    """XLA puts the names of the calls that lead to an op before its own."""
    while path and path not in known:
        path = path.partition("/")[2]
    return path or None
