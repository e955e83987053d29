"""Runs a module's text on StableHLO's reference interpreter, which shares no code with XLA."""

import ml_dtypes
import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir


def interpret(text, *arrays):
    with mlir.make_ir_context(), ir.Location.unknown():
        results = stablehlo.eval_module(ir.Module.parse(text), list(map(_attribute, arrays)))
        return [_array(ir.DenseElementsAttr(each)) for each in results]


def _attribute(array):
    array = np.array(array, order="C")
    if array.dtype == ml_dtypes.bfloat16:
        return _bitcast(ir.DenseElementsAttr.get(array.view(np.int16)), ir.BF16Type.get())
    return ir.DenseElementsAttr.get(array, signless=array.dtype.kind != "u")


def _array(attribute):
    if str(attribute.type.element_type) == "bf16":
        bits = _bitcast(attribute, ir.IntegerType.get_signless(16))
        return np.array(bits).view(ml_dtypes.bfloat16)
    return np.array(attribute)


def _bitcast(attribute, element):
    """MLIR's bindings have no bfloat16 arrays, so those cross as integers."""
    old, new = attribute.type, ir.RankedTensorType.get(attribute.type.shape, element)
    text = f"""func.func @main(%x: {old}) -> {new} {{
      %y = stablehlo.bitcast_convert %x : ({old}) -> {new}
      return %y : {new}
    }}"""
    return ir.DenseElementsAttr(stablehlo.eval_module(ir.Module.parse(text), [attribute])[0])
