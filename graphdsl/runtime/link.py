"""The one JAX primitive through which our StableHLO text enters a jitted function."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func
from jax.interpreters import mlir

from graphdsl.ir import dtypes
from graphdsl.ir.shapes import TensorType
from graphdsl.lower.flow import HostCall, on_the_wire
from graphdsl.lower.module import Module
from graphdsl.runtime.callbacks import answering


def abstract(type_: TensorType) -> Any:
    return jax.core.ShapedArray(tuple(type_.shape), type_.dtype.dtype)


class _Linked:
    """A primitive's parameter: hashed by identity, and holding no weights for JAX to cache."""

    def __init__(self, module: Module) -> None:
        self.text, self.results = module.text, [abstract(type_) for type_ in module.results]
        self.host_calls = module.host_calls


def _custom_calls(module: Any) -> list[Any]:
    found = []

    def visit(operation: Any) -> Any:
        if operation.name == "stablehlo.custom_call":
            found.append(operation)
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    return found


def _call_back(context: Any, operation: Any, call: HostCall) -> None:
    flag, report = TensorType(dtypes.bool_, ()), TensorType(dtypes.int32, ())
    given = [
        abstract(on_the_wire(type_))
        for type_ in (report, *call.operands)
        if not isinstance(type_, int)
    ]
    made = [abstract(on_the_wire(type_)) for type_ in (flag, *call.results)]
    with ir.InsertionPoint(operation):
        results, _, _ = mlir.emit_python_callback(
            context.replace(avals_in=given, avals_out=made),
            answering(call),
            None,
            list(operation.operands),
            given,
            made,
            has_side_effect=True,
            returns_token=False,
        )
    for old, new in zip(operation.results, results, strict=True):
        old.replace_all_uses_with(new)
    operation.erase()


def _splice(context: Any, *operands: Any, linked: _Linked) -> Sequence[Any]:
    module, outer = ir.Module.parse(linked.text), context.module_context
    for operation in _custom_calls(module) if linked.host_calls else ():
        number = int(ir.StringAttr(operation.attributes["backend_config"]).value)
        _call_back(context, operation, linked.host_calls[number])
    main: Any = ir.SymbolTable(module.operation)["main"]
    types = main.type.results
    name = mlir.merge_mlir_modules(outer.module, "graph", module, dst_symtab=outer.symbol_table)
    return list(func.CallOp(types, ir.FlatSymbolRefAttr.get(name), operands).results)


_call_module = core.Primitive("graphdsl_module")
_call_module.multiple_results = True
_call_module.def_abstract_eval(lambda *operands, linked: linked.results)
mlir.register_lowering(_call_module, _splice, cacheable=False)


def as_function(module: Module) -> Callable[..., Sequence[Any]]:
    """The module's `main`, as a function that `jax.jit` can take."""
    linked = _Linked(module)

    def graphdsl_program(*operands: Any) -> Sequence[Any]:
        return tuple(_call_module.bind(*operands, linked=linked))

    return graphdsl_program
