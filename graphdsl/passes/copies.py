"""Copier, the base of every pass that builds a new graph from an old one."""

import copy
import itertools
from collections import ChainMap
from collections.abc import Hashable, Iterable, Mapping, MutableMapping, Sequence

from graphdsl.errors import Diagnostic, ValidationError
from graphdsl.ir.check import validation
from graphdsl.ir.check.inference import instantiate
from graphdsl.ir.check.refinement import is_size_of
from graphdsl.ir.graph import Graph
from graphdsl.ir.locations import Location, attributed_to, validation_error
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.builtin import AsSize, Placeholder
from graphdsl.ir.opdef.signature import Spec, spec_of
from graphdsl.ir.regions import Region, RegionOp, parameter_spec
from graphdsl.ir.scope import Scope
from graphdsl.ir.size_tensors import built_into, checked, element, known, reference_in
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes import algebra
from graphdsl.ir.types.sizes.dims import Dim, Size, name_of, substituted


class Copier:
    """Copies operations into a scope, and maps each old tensor, op and size to its copy.

    Types are inferred again, so a copy's may differ from the original's. With `fresh_names`, a name
    that the scope already has gets a suffix. A pass is a subclass that overrides `visit`, or else
    `spec` or `size`.
    """

    def __init__(self, scope: Scope, fresh_names: bool = False) -> None:
        self.scope = scope
        self.values: dict[Output, Output] = {}
        self.operations: dict[Operation, Sequence[Operation]] = {}
        """The new ops that replace each old op as a control input: none, if it need not run."""
        self.sizes: MutableMapping[str, Size] = {}
        self._heads: dict[str, str] | None = {} if fresh_names else None
        self.stale: list[Diagnostic] = []
        """Where the copy has changed a shape that other ops still have the old sizes of."""
        self._built_in: set[Output] = set()
        self._outermost = self
        self._regions: dict[Hashable, Region] = {}

    @property
    def graph(self) -> Graph:
        assert isinstance(self.scope.env, Graph)
        return self.scope.env

    def copy_all(self, operations: Sequence[Operation]) -> None:
        """Visits each operation in turn. The operations of regions go through here too."""
        for operation in operations:
            self.visit(operation)

    def visit(self, old: Operation) -> None:
        """Copies one operation. A subclass overrides this to rewrite or drop it instead."""
        self.copy(old)

    def value(self, old: Output) -> Output:
        """The new tensor for an old one, whose operation must have been visited."""
        return self.values[old]

    def copy_region(self, old: Region) -> None:
        """Visits the operations of a region whose parameters have their copies."""
        self.copy_all(old.operations[len(old.parameters) :])

    def copy(
        self,
        old: Operation,
        inputs: Iterable[Output] | None = None,
        path: str | None = None,
        size_tensors: Mapping[Output, Output] | None = None,
    ) -> Operation:
        """Copies `old`, by default with its own name and the copies of its inputs.

        Sizes that were given as tensors are worked out again, if those tensors have copies.
        """
        given = map(self.value, old.inputs) if inputs is None else inputs
        tensors, had = size_tensors or self.values, old.env.size_tensors(old)
        is_followed = had and all(x in tensors for x in had)
        spec = self._from_size_tensors(old, tensors) if is_followed else self.spec(old)
        if had and not is_followed:
            self.build_in(old)
        new = self.add(old, spec, given, path)
        if new.is_a(AsSize):
            self._fold(old, new)
        self.merge(old, new)
        return new

    def build_in(self, old: Operation) -> None:
        """Notes that no edit will reach the sizes that `old` was given as tensors."""
        behind = old.env.knowledge.behind(old.env.size_tensors(old), self._built_in)
        self._built_in |= behind
        for x in filter(self.values.__contains__, behind):
            self.values[x].op.env.built_in.add(self.values[x].op)

    def _fold(self, old: Operation, new: Operation) -> None:
        """Makes a size exact if data decided it, and in the copy shapes and constants do."""
        (x,), most, name = new.inputs, new.attrs["max"], name_of(old.outputs[0].shape[0])
        size = None if new.signature.fault or new.control_inputs or x.rank is None else known(x)[0]
        fits = size is not None and (size >= 0) is True and (most is None or (size <= most) is True)
        if name and fits and (size := built_into(new.scope, x)[0]) is not None:
            self.sizes[name] = size

    def _from_size_tensors(self, old: Operation, tensors: Mapping[Output, Output]) -> Spec:
        graph = old.env
        assert isinstance(graph, Graph)
        prefix = f"{self.scope.names.prefix}{self._free(old.path)}/sizes/"
        helpers = self.scope.under(self.scope.env.names_under(prefix))

        def new_size(size: Dim) -> Size:
            if (found := reference_in(size)) is None:
                return self.size(size)
            was = graph.output(found[0])
            if (now := checked(helpers, tensors[was], old.name)).shape != was.shape:
                reason = f"it takes its sizes from {was.type}, and cannot from {now.type}"
                raise validation_error(reason, old.name)
            return element(helpers, now, found[1])

        with attributed_to(old.location):
            return spec_of(old.op_class, graph.attrs_as_written[old], old.spec.arity).with_sizes(
                new_size
            )

    def merge(self, old: Operation, new: Operation) -> None:
        """Maps the op `old` to `new`, and likewise each of its outputs that is not yet mapped."""
        self.operations[old] = (new,)
        for x, y in zip(old.outputs, new.outputs, strict=False):
            if x not in self.values:
                self.bind(x, y)
        if len(new.outputs) < len(old.outputs):  # a faulty op may not know how many it has
            raise ValidationError(validation.faults([new]))
        if old.op_class.READS_ONLY_SHAPES and old in old.env.built_in and new.is_a(old.op_class):
            self._compare_shapes(old, new)

    def _compare_shapes(self, old: Operation, new: Operation) -> None:
        """Notes if a shape that was built into other ops is no longer that of its tensor."""
        was, now = old.inputs[0], new.inputs[0]
        sizes = [substituted(size, self.sizes) for size in was.shape] if was.rank else []
        if was.rank != now.rank or not all(is_size_of(now, *each) for each in enumerate(sizes)):
            reason = f"the shape of {was.type} was built into other ops, so it cannot be {now.type}"
            self._outermost.stale.append(old.location.diagnostic(old.name, reason))

    def refuse_stale(self) -> None:
        if self.stale:
            raise ValidationError(self.stale)

    def add(
        self,
        like: Operation,
        spec: Spec,
        inputs: Iterable[Output],
        path: str | None = None,
    ) -> Operation:
        """Adds an op with the name, location and all that the scope gave to the old op `like`."""
        scope = self.scope.with_metadata(**like.metadata) if like.scope.metadata else self.scope
        if like.control_inputs:
            earlier = (new for old in like.control_inputs for new in self.operations[old])
            scope = scope.with_control_dependencies([*scope.control_dependencies, *earlier])
        if like.device is not None:
            scope = scope.with_device(like.device)
        path, inputs = self._free(path or like.path), tuple(inputs)
        if spec.regions:
            spec = self._with_regions(like, spec, inputs, scope.names.prefix + path)
        new = scope.apply(spec, inputs, path, self.location(like))
        if like in like.env.built_in:
            scope.env.built_in.add(new)
        return new

    def location(self, old: Operation) -> Location:
        """The source line that the copy of `old` points to."""
        return old.location

    def _free(self, path: str) -> str:
        if self._heads is None:
            return path
        head, slash, rest = path.partition("/")
        if head not in self._heads:
            self._heads[head] = self.scope.unnamed.claim(head).removeprefix(self.scope.names.prefix)
        return self._heads[head] + slash + rest

    def _with_regions(
        self, old: Operation, spec: Spec, inputs: Sequence[Output], name: str
    ) -> Spec:
        """`spec` with each of its regions copied for the types of the new inputs."""
        op = instantiate(spec, tuple(x.type for x in inputs)).op
        assert isinstance(op, RegionOp)
        attrs = dict(spec.attrs)
        for field, types in op.parameter_types().items():
            region = attrs[field]
            if self.can_share(region, types):
                continue
            if (key := (region, *types)) not in self._regions:
                if region.name.startswith(f"{old.name}/"):
                    new_name = name + region.name.removeprefix(old.name)
                else:  # a function, which other ops may share
                    new_name = self.function_name(region)
                self._regions[key] = self._copied_region(region, types, new_name)
            attrs[field] = self._regions[key]
        return spec_of(spec.op_class, attrs, spec.arity)

    def function_name(self, old: Region) -> str:
        """The name for the copy of a function's region."""
        return self._outermost.scope.names.reserve(self._outermost._free(old.name))

    def can_share(self, region: Region, types: Sequence[TensorType | None]) -> bool:
        """Whether a copy of an op may hold the same region as the original."""
        return False

    def _copied_region(self, old: Region, types: Sequence[TensorType | None], name: str) -> Region:
        new, inner = Region(self.scope.env, name), copy.copy(self)
        inner.scope, inner.values, inner.operations = new.scope, {}, {}
        inner.sizes, inner._heads = ChainMap({}, self.sizes), None
        for position, x in enumerate(old.parameters):
            type_ = types[position] if position < len(types) else None
            spec = inner.spec(x.op) if type_ is None else parameter_spec(type_)
            inner.merge(x.op, inner.add(x.op, spec, ()))
        inner.copy_region(old)
        new.close(list(map(inner.value, old.results)))
        return new

    def bind(self, old: Output, new: Output) -> None:
        """Maps the tensor `old` to `new`, and the sizes named after `old` to those of `new`."""
        self.values[old] = new
        self.pass_on_aliases(old, new)
        if old.op.signature.unnamed and old.rank and old.rank == new.rank:
            given = set(map(str, old.op.attrs["names"])) if old.op.op_class.NAMES_SIZES else ()
            for size, now in zip(old.shape, new.shape, strict=True):
                if (name := name_of(size)) and (name.startswith("?") or name in given):
                    self.sizes.setdefault(name, now)

    def pass_on_aliases(self, old: Output, new: Output) -> None:
        """Gives `new` the aliases of `old`, if it is in a copy that keeps names."""
        for name in old.op.env.aliases.of(old) if self._heads is None else ():
            new.op.env.aliases.add(name, new)

    def spec(self, old: Operation) -> Spec:
        """The op and attributes that the copy of `old` gets."""
        spec = old.spec
        if spec.op_class.NAMES_SIZES:
            return spec.with_all_sizes(self._free_size_name)
        return spec.with_sizes(self.size)

    def _free_size_name(self, size: Dim) -> Dim:
        old, graph = size.poly.atoms[0], self.graph
        for count in itertools.count():
            new = algebra.symbol(f"{old.name}_{count}" if count else old.name, old.limits)
            (own,) = new.atoms
            if graph.is_new_size(own.name) and graph.size_names.declared.get(own.name, own) is own:
                break
        return Dim(new)

    def size(self, old: Dim) -> Size:
        """The new size for a symbolic size in an attribute."""
        return substituted(old, self.sizes)


def new_copier() -> Copier:
    """A copier into a new graph, which `finish` then returns."""
    return Copier(Graph(defer_errors=True).scope)


def finish(copier: Copier, original: Graph) -> Graph:
    """Returns the copier's graph, or raises all its faults unless `original` defers errors."""
    copier.refuse_stale()
    graph = copier.graph
    graph.defer_errors = original.defer_errors
    if not graph.defer_errors and any(op.signature.fault for op in graph.operations):
        raise ValidationError(validation.faults(graph.operations))
    return graph


def name_for(x: Output, op_stays: bool) -> str:
    """A name for a new op that gives `x`: that of its old op if it is free, or one under it."""
    if not op_stays and not x.index:
        return x.op.path
    name = f"{x.op.path}/output_{x.index}"
    graph = x.op.env
    while isinstance(graph, Graph) and graph.scope.names.prefix + name in graph:
        name += "_"
    return name


def is_interface(operation: Operation) -> bool:
    """Whether an op matters even if no other reads it: users feed it, or it has an effect."""
    spec = operation.spec
    return spec.is_a(Placeholder) or spec.effects == "writes"


class LiveCopier(Copier):
    """Leaves out the operations of a region that neither its results nor its effects need."""

    def copy_region(self, old: Region) -> None:
        self.copy_all(old.live.operations)
