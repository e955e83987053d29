"""The one JAX primitive through which our StableHLO text enters a jitted function."""

import re
import zlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.compilation_cache import compilation_cache
from jax.extend import core
from jax.extend.backend import get_backend
from jax.extend.mlir import ir, refine_polymorphic_shapes
from jax.extend.mlir.dialects import func, stablehlo
from jax.interpreters import mlir

from graphdsl.errors import InvalidArgumentError
from graphdsl.ir.locations import here
from graphdsl.ir.types.dtypes import Array
from graphdsl.ir.types.shapes import TensorType
from graphdsl.lower.custom.fragments import Fragment
from graphdsl.lower.effects import HOST_CALL, NEWS, HostCall, on_the_wire
from graphdsl.lower.module import Module
from graphdsl.runtime.xla import factorisations, polls, user_rules
from graphdsl.runtime.xla.callbacks import callback_for
from graphdsl.runtime.xla.devices import Grid, OneDevice

jax.ffi.register_ffi_target(polls.TARGET, jax.ffi.pycapsule(polls.handler), platform="cpu")


def abstract(type_: TensorType) -> Any:
    return jax.core.ShapedArray(tuple(type_.shape), type_.dtype.dtype)


class _Linked:
    """A module as the primitive's parameter. It is callable so that JAX caches it only weakly."""

    def __init__(self, module: Module, on_mesh: bool, results: Sequence[Any] | None = None) -> None:
        self.on_mesh = on_mesh and bool(module.host_calls)
        self.text, self.name = module.text, "graph"
        self.results = results or [abstract(type_) for type_ in module.convention.result_types]
        self.host_calls = module.host_calls
        self.untried: Sequence[Fragment] = ()
        """What users' rules wrote, if it is the caller's own program that XLA will compile."""

    def __call__(self, context: Any, *operands: Any) -> Sequence[Any]:
        return _splice(context, operands, self)


def _called(module: Any, *names: str) -> list[Any]:
    found = []

    def visit(operation: Any) -> Any:
        if operation.name.removeprefix("stablehlo.") in names:
            found.append(operation)
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    return found


def _call_back(context: Any, operation: Any, call: HostCall) -> None:
    """Replaces one of our custom calls by a callback of JAX's."""
    given = [
        abstract(on_the_wire(type_))
        for type_ in (NEWS, *call.operands)
        if not isinstance(type_, int)
    ]
    made = [abstract(on_the_wire(type_)) for type_ in (NEWS, *call.results)]
    with ir.InsertionPoint(operation), operation.location:
        results, _, _ = mlir.emit_python_callback(
            context.replace(avals_in=given, avals_out=made),
            callback_for(call),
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


def _poll(context: Any, operation: Any, number: int) -> None:
    """Replaces one of our custom calls by a call of `polls.handler`."""
    rule, word = jax.ffi.ffi_lowering(polls.TARGET, has_side_effect=True), abstract(NEWS)
    with ir.InsertionPoint(operation), operation.location:
        operands = *operation.operands, mlir.ir_constant(np.int32(number))
        (news,) = rule(context.replace(avals_in=[word, word], avals_out=[word]), *operands)
    operation.result.replace_all_uses_with(news)
    operation.erase()


def _splice(context: Any, operands: Sequence[Any], linked: _Linked) -> Sequence[Any]:
    """Merges our text into the module that JAX is writing, and calls its `main`."""
    module, outer = ir.Module.parse(linked.text), context.module_context
    # An export, or a lowering with no backend, is compiled elsewhere, and may find other targets.
    if linked.untried and outer.backend and not outer.lowering_parameters.for_export:
        user_rules.compile_each(linked.untried, outer.backend.local_devices()[0])
    found = (
        _called(module, *factorisations.STATEMENTS) if factorisations.are_in(linked.text) else []
    )
    routines = [(each, routine) for each in found if (routine := factorisations.routine_for(each))]
    others, is_one_cpu = set(), tuple(outer.platforms) == ("cpu",) and not linked.on_mesh
    for operation in _called(module, "custom_call") if linked.host_calls else ():
        if ir.StringAttr(operation.attributes["call_target_name"]).value == HOST_CALL:
            number = int(ir.StringAttr(operation.attributes["backend_config"]).value)
            call = linked.host_calls[number]
            if is_one_cpu and not (call.operands or call.results):
                _poll(context, operation, number)
            else:
                _call_back(context, operation, call)
        else:
            others.add(operation)
    for operation in _called(module, "custom_call", "send", "recv") if linked.on_mesh else ():
        if operation in others:  # a user's call or a factorisation runs on every device
            continue
        first_device = ["<mesh<[], device_ids=[0]>, []>"] * len(operation.results)
        attribute = f"#sdy.sharding_per_value<[{', '.join(first_device)}]>"
        operation.attributes["sdy.sharding"] = ir.Attribute.parse(attribute)
    main: Any = ir.SymbolTable(module.operation)["main"]
    types = main.type.results
    name = mlir.merge_mlir_modules(outer.module, linked.name, module, dst_symtab=outer.symbol_table)
    for operation, routine in routines:  # only now, or the merge might rename what JAX's code calls
        factorisations.replace(context, operation, routine)
    results = func.CallOp(types, ir.FlatSymbolRefAttr.get(name), operands).results
    # A size that is static to JAX may be a `?` in our text, or the other way round.
    wanted = [
        ir.RankedTensorType.get(list(map(_mlir_size, aval.shape)), type_.element_type)
        for aval, type_ in zip(linked.results, types, strict=True)
    ]
    pairs = zip(results, wanted, strict=True)
    return [x if x.type == type_ else stablehlo.convert(type_, x) for x, type_ in pairs]


def _mlir_size(size: Any) -> int:
    is_symbolic = jax.export.is_symbolic_dim(size)
    return int(ir.ShapedType.get_dynamic_size() if is_symbolic else size)


_call_module = core.Primitive("graphdsl_module")
_call_module.multiple_results = True
_call_module.def_abstract_eval(lambda *operands, linked: linked.results)
mlir.register_lowering(_call_module, lambda *given, linked: linked(*given), cacheable=False)


def call(module: Module, operands: Sequence[Any], shapes: Sequence[Any]) -> tuple[Any, ...]:
    """Calls a module from a function that JAX is tracing. `shapes` are those of its results."""
    pairs = zip(shapes, module.convention.result_types, strict=True)
    results = [jax.core.ShapedArray(tuple(shape), type_.dtype.dtype) for shape, type_ in pairs]
    user_rules.verify(module.fragments)
    linked = _Linked(module, False, results)
    linked.untried = module.fragments
    return tuple(_call_module.bind(*operands, linked=linked))


def cache_programs_in(folder: str) -> None:
    compilation_cache.reset_cache()  # or the first compile of the process would have settled it
    compilation_cache.set_cache_dir(folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def portable(text: str, version: str) -> bytes:
    """A module as bytes that StableHLO reads from that version on."""
    oldest, newest = stablehlo.get_minimum_version(), stablehlo.get_current_version()
    is_version = isinstance(version, str) and re.fullmatch(r"([0-9]{1,4}\.){2}[0-9]{1,4}", version)
    if not is_version or not _parts(oldest) <= _parts(version) <= _parts(newest):
        reason = f"a version of StableHLO is from {oldest!r} to {newest!r} here, not {version!r}"
        raise InvalidArgumentError(here(reason))
    try:
        return bytes(stablehlo.serialize_portable_artifact_str(text, version))
    except ValueError:
        reason = f"StableHLO {version} lacks something that this graph needs"
        raise InvalidArgumentError(here(reason, hint=f"try a later one, up to {newest}")) from None


def refined(text: str, arguments: Sequence[Any]) -> str:
    """A module with `?` in its types as static text, for arguments of these arrays' shapes."""
    with mlir.make_ir_context(), ir.Location.unknown():
        module = ir.Module.parse(text)
        main: Any = ir.SymbolTable(module.operation)["main"]
        for x, array in zip(main.arguments, arguments, strict=True):
            x.set_type(ir.RankedTensorType.get(array.shape, x.type.element_type))
        type_ = ir.FunctionType.get([x.type for x in main.arguments], main.type.results)
        main.attributes["function_type"] = ir.TypeAttr.get(type_)
        return str(ir.Module.parse(refine_polymorphic_shapes(mlir.module_to_bytecode(module))))


def run_refined(text: str, arguments: Sequence[Array]) -> list[Array]:
    """Refines a module for some arrays, and runs it on them with none of a session's options."""
    client = get_backend()
    with jax.enable_x64(True):
        program = client.compile_and_load(refined(text, arguments), client.devices()[:1])
        return list(map(np.asarray, program.execute(list(map(jax.device_put, arguments)))))


def _parts(version: str) -> list[int]:
    return list(map(int, version.split(".")))


def lowered(module: Module, devices: OneDevice | Grid) -> Any:
    """The module's `main`, lowered by JAX and ready to compile."""
    function, arguments = jitted(module, devices)
    with jax.enable_x64(True), devices.entered():
        return function.lower(*arguments)


def jitted(module: Module, devices: OneDevice | Grid) -> tuple[Any, list[Any]]:
    """The module's `main` as a jitted function, and the types of its arguments."""
    linked = _Linked(module, devices.mesh is not None and devices.mesh.size > 1)
    # The compile cache overlooks locations, and a profile needs a program with these ops' names.
    linked.name += f"_{zlib.crc32(' '.join(module.op_names).encode()):08x}"

    def graphdsl_program(*operands: Any) -> Sequence[Any]:
        return tuple(_call_module.bind(*operands, linked=linked))

    convention, whole = module.convention, devices.sharding(None)
    types, taken = convention.operand_types, list(map(devices.sharding, convention.shardings))
    written = (taken[position] for position in convention.written)
    results = [None if devices.mesh else whole] * len(convention.results)  # XLA chooses on a mesh
    function = jax.jit(
        graphdsl_program,
        in_shardings=(*taken, *[whole] * (len(types) - len(taken))),
        out_shardings=tuple(
            convention.gives(written, results, [whole] * len(convention.resumed), whole)
        ),
        donate_argnums=convention.donated,
    )
    return function, [jax.ShapeDtypeStruct(tuple(t.shape), t.dtype.dtype) for t in types]
