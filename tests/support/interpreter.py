"""Runs a module's text on StableHLO's reference interpreter, which shares no code with XLA."""

import re

import ml_dtypes
import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir


def interpret(text, *arrays):
    with mlir.make_ir_context(), ir.Location.unknown():
        module = ir.Module.parse(text)
        signature = ir.FunctionType(
            ir.SymbolTable(module.operation)["main"].attributes["function_type"].value
        )
        if "complex" in str(signature):
            return _by_parts(text, signature, arrays)
        results = stablehlo.eval_module(module, list(map(_attribute, arrays)))
        return [_array(ir.DenseElementsAttr(each)) for each in results]


def _by_parts(text, signature, arrays):
    """MLIR's bindings have no complex arrays, so a new `main` takes and gives their parts."""
    inputs, outputs = (
        [str(each) for each in types] for types in (signature.inputs, signature.results)
    )
    parameters, body, returned = [], [], {}
    for i, whole in enumerate(inputs):
        if (part := _part(whole)) == whole:
            parameters.append(f"%x{i}: {whole}")
        else:
            parameters += [f"%real{i}: {part}", f"%imag{i}: {part}"]
            body.append(f"%x{i} = stablehlo.complex %real{i}, %imag{i} : {whole}")
    xs, ys = (
        ", ".join(f"%{c}{i}" for i in range(len(each)))
        for c, each in zip("xy", (inputs, outputs), strict=True)
    )
    body.append(f"{ys} = func.call @whole({xs}) : {signature}")
    for i, whole in enumerate(outputs):
        if (part := _part(whole)) == whole:
            returned[f"%y{i}"] = whole
        for op in ("real", "imag") if part != whole else ():
            body.append(f"%{op}_y{i} = stablehlo.{op} %y{i} : ({whole}) -> {part}")
            returned[f"%{op}_y{i}"] = part
    types = ", ".join(returned.values())
    body.append(f"return {', '.join(returned)} : {types}")
    main = "\n".join([f"func.func @main({', '.join(parameters)}) -> ({types}) {{", *body, "}"])
    text = re.sub(r"func\.func (public )?@main", f"{main}\nfunc.func @whole", text)
    parts = (p for x in arrays for p in ((x.real, x.imag) if np.iscomplexobj(x) else (x,)))
    found = iter(interpret(text, *parts))
    return [_joined(next(found), next(found)) if "complex" in y else next(found) for y in outputs]


def _part(type_):
    return re.sub(r"complex<(\w+)>", r"\1", type_)


def _joined(real, imag):
    return np.stack([real, imag], axis=-1).view(np.result_type(real, np.complex64))[..., 0]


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
