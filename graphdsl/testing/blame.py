"""Says which use of an op an exception came from, when there is no finished Case to show."""

import contextlib
import traceback
from collections.abc import Iterator, Mapping

import numpy as np

from graphdsl.ir.opdef.signature import Signature
from graphdsl.ir.types.sizes.dims import symbols_in

_LONGEST_ATTRIBUTE = 200  # characters


@contextlib.contextmanager
def blamed(dims: Mapping[str, int]) -> Iterator[None]:
    """Adds a note with the op, its operand types and its attributes to an error from a rule."""
    try:
        yield
    except Exception as error:
        if signature := _outermost_signature(error):
            error.add_note(f"While drawing the case {describe(signature, dims)}")
        raise


def _outermost_signature(error: Exception) -> Signature | None:
    # An op whose rule raised is in no graph, and the rule may have run from a sample, a region or
    # a mutation. Every such way goes through a function that holds the op's signature.
    for frame, _ in traceback.walk_tb(error.__traceback__):
        for value in frame.f_locals.values():
            if isinstance(value, Signature):
                return value
    return None


def describe(signature: Signature, dims: Mapping[str, int]) -> str:
    """One line such as `Decimate(x: float32[n], step=2), where n = 17`."""
    spec = signature.spec
    names = spec.op_class.schema.operand_names(spec.arity)
    parts = [f"{name}: {type_}" for name, type_ in zip(names, signature.operands, strict=True)]
    with np.printoptions(threshold=8):
        texts = {name: " ".join(repr(value).split()) for name, value in spec.attrs.items()}
    parts += [f"{name}={text[:_LONGEST_ATTRIBUTE]}" for name, text in texts.items()]
    used = spec.symbols.union(*map(symbols_in, signature.operand_sizes()))
    sizes = ", ".join(f"{name} = {size}" for name, size in dims.items() if name in used)
    return f"{spec.op_class.OP_NAME}({', '.join(parts)}){sizes and f', where {sizes}'}"
