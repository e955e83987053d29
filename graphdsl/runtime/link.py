"""The one JAX primitive through which our StableHLO text enters a jitted function."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func
from jax.interpreters import mlir

from graphdsl.ir.shapes import TensorType
from graphdsl.lower.module import Module


def abstract(type_: TensorType) -> Any:
    return jax.core.ShapedArray(tuple(type_.shape), type_.dtype.dtype)


class _Linked:
    """A primitive's parameter: hashed by identity, and holding no weights for JAX to cache."""

    def __init__(self, module: Module) -> None:
        self.text, self.results = module.text, [abstract(type_) for type_ in module.results]


def _splice(context: Any, *operands: Any, linked: _Linked) -> Sequence[Any]:
    module, outer = ir.Module.parse(linked.text), context.module_context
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
