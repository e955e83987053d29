"""Graph, the environment that records ops so that a session can run them."""

from __future__ import annotations

import copy
import itertools
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

from graphdsl.errors import MisuseError, NotFoundError, ValidationError
from graphdsl.ir import names, network, size_tensors, snapshots
from graphdsl.ir.check import diagnostics, likely_types, validation
from graphdsl.ir.check.inference import named_results
from graphdsl.ir.locations import here, misuse, validation_error
from graphdsl.ir.mesh import Mesh, as_mesh
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.builtin import Placeholder
from graphdsl.ir.opdef.signature import Signature, Spec
from graphdsl.ir.scope import Environment
from graphdsl.ir.size_names import SizeNames
from graphdsl.ir.text import printer
from graphdsl.ir.traversal import sinks
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes.dims import Dim, Size
from graphdsl.ir.types.sizes.polynomial import Poly

if TYPE_CHECKING:
    import networkx

_INDEX = re.compile(r"0|[1-9][0-9]{0,8}")


class Graph(Environment):
    """Operations in the order they were made, which is also an order in which they can run.

    An op that can never be valid raises from the line that makes it. With `defer_errors`, it is
    added instead, and `validate` reports every such op at once. `copy.deepcopy` and `pickle` give
    a separate graph, to which any nodes that are copied along with it belong.

    >>> with gd.Graph() as graph:
    ...     y = gd.exp(gd.placeholder(gd.float32, ["n"], name="x"))
    >>> print(graph)
    graphdsl 1
    x: float32[n] = Placeholder()
    Exp: float32[n] = Exp(x)
    end graph
    """

    follows_size_tensors = True
    _repr_svg_: ClassVar[Callable[[Graph], str | None]]
    _repr_html_: ClassVar[Callable[[Graph], str | None]]
    """The picture and the page that a notebook shows. `graphdsl.analysis` supplies them."""
    trainable_variables: list[Any]
    """The variables that an optimiser can train. `graphdsl.optimizers` supplies the property."""

    def __init__(self, defer_errors: bool = False) -> None:
        super().__init__()
        self.defer_errors = defer_errors
        self._by_name: dict[str, Operation] = {}
        self.size_names = SizeNames()
        self.named_sizes: dict[str, Size] = {}
        """The sizes that ops have named, here or in a graph around this one."""
        self._size_sources: dict[str, Output] = {}
        self._own_sizes: set[Poly] = set()
        """The sizes that have proved to be in this graph's own symbols already."""
        self._consumers: tuple[int, dict[Output, list[Operation]]] = 0, {}
        """Who reads each tensor, among so many of the first ops. It catches up when asked."""

    def result_types(self, signature: Signature, name: str) -> Sequence[TensorType]:
        if signature.fault and self.defer_errors:
            signature = likely_types.best_guess(signature)
        return named_results(signature, name)

    def accept(self, operation: Operation) -> None:
        signature = operation.signature
        if signature.fault and not self.defer_errors:
            raise ValidationError([diagnostics.of_fault(operation, signature)])
        if signature.spec.regions:
            _check_distinct_variables(operation)
        if signature.unnamed and signature.spec.op_class.NAMES_SIZES and not signature.fault:
            self._take_names(operation)
        self._by_name[operation.name] = operation

    def _take_names(self, operation: Operation) -> None:
        (y,) = operation.outputs
        pairs = zip(operation.attrs["names"], y.shape, strict=True)
        for name, size in [(str(name), size) for name, size in pairs if name is not None]:
            if not self.is_new_size(name):
                raise validation_error(
                    f"the graph has a size called {name} already", operation.name
                )
            self.named_sizes = {**self.named_sizes, name: size}
            self._size_sources[name] = y

    def is_new_size(self, name: str) -> bool:
        """Whether an op here may give this name to a size."""
        return name not in self.named_sizes and name not in self.size_names.used

    def with_own_sizes(self, spec: Spec) -> Spec:
        if spec.symbols and self._own_sizes.issuperset(spec.sizes):
            return spec
        names = self.size_names
        given = {} if spec.op_class.NAMES_SIZES else self.named_sizes
        own = {size: names.meaning(Dim(size), given) for size in spec.sizes}
        if spec.symbols:
            names.used.update(n for size in spec.sizes for n in size.symbols if n not in given)
        is_same = all(getattr(new, "poly", None) is old for old, new in own.items())
        if is_same and spec.symbols:
            self._own_sizes |= spec.sizes
        return spec if is_same else spec.with_all_sizes(lambda size: own[size.poly])

    def size_tensors(self, operation: Operation) -> Sequence[Output]:
        attrs = self.attrs_as_written.get(operation)
        return list(map(self.output, size_tensors.names_in(attrs))) if attrs else ()

    def consumers(self, x: Output) -> tuple[Operation, ...]:
        with self.lock:
            count, found = self._consumers
            for operation in self.added_after(count):
                for each in dict.fromkeys((*operation.inputs, *self.size_tensors(operation))):
                    found.setdefault(each, []).append(operation)
            self._consumers = len(self), found
            return tuple(found.get(x, ()))

    def added_after(self, count: int) -> list[Operation]:
        """The operations after the first `count`."""
        newest = reversed(self._by_name.values())
        return list(itertools.islice(newest, len(self) - count))[::-1]

    def withdraw_last(self) -> Operation:
        """Takes back the newest operation, for an importer that will add it under another name."""
        last = self._by_name.popitem()[1]
        self.built_in.discard(last)
        self._consumers = 0, {}
        for name in [name for name, y in self._size_sources.items() if y.op is last]:
            del self._size_sources[name], self.named_sizes[name]
        return last

    def __exit__(self, *exception: object) -> None:
        super().__exit__()
        # Code that reads a faulty result's shape may fail, and then the fault is the real error.
        error = exception[1]
        if (
            self.defer_errors
            and isinstance(error, MisuseError)
            and (found := validation.faults(self.operations))
        ):
            raise ValidationError(found) from error

    @property
    def operations(self) -> tuple[Operation, ...]:
        """Every operation, in the order in which they were made."""
        with self.lock:
            return tuple(self._by_name.values())

    @property
    def parameters(self) -> Sequence[Output]:
        """The outputs of its placeholders."""
        return [op.outputs[0] for op in self.operations if op.is_a(Placeholder)]

    @property
    def results(self) -> Sequence[Output]:
        """The outputs of the ops that no other op needs or has built in, placeholders aside."""
        ends = (op for op in sinks(self) if not op.is_a(Placeholder) and op not in self.built_in)
        return [x for op in ends for x in op.outputs]

    def to_networkx(self) -> networkx.MultiDiGraph[str]:
        """A node for each op, keyed by its name, and an edge for each input and control input."""
        return network.to_networkx(self)

    def operation(self, name: str) -> Operation:
        """The operation with this full name, or the one behind the tensor with this alias."""
        found = self._by_name.get(name)
        if found is None and name in self.aliases.tensors:
            return self.aliases.tensors[name].op
        if found is None:
            hint = names.suggestion(str(name), [*self.aliases.tensors, *self._by_name])
            raise NotFoundError(here(f"the graph has no op called {name!r}", hint=hint))
        return found

    def output(self, name: str) -> Output:
        """The output called `op:index`. A name without an index means the first.

        In an imported ONNX model, it also takes the name that the file has for a tensor.
        """
        if (aliased := self.aliases.tensors.get(str(name))) is not None:
            return aliased
        op_name, colon, index = str(name).partition(":")
        outputs = self.operation(op_name).outputs
        if not _INDEX.fullmatch(index := index if colon else "0") or int(index) >= len(outputs):
            have = ", ".join(repr(x.name) for x in outputs[:8]) or "no outputs"
            have += f" and {len(outputs) - 8} more" * (len(outputs) > 8)
            raise NotFoundError(here(f"there is no output {name!r}; the op has {have}", op_name))
        return outputs[int(index)]

    def source_of(self, size: str) -> Output | None:
        output, _, _ = size.rpartition(".")
        return self.output(output.removeprefix("?")) if output else self._size_sources.get(size)

    def __contains__(self, name: object) -> bool:
        """Whether an op has this full name."""
        return isinstance(name, str) and name in self._by_name

    def __len__(self) -> int:
        return len(self._by_name)

    def __bool__(self) -> bool:
        return True

    def __getstate__(self) -> Any:
        return snapshots.take(self)

    def __setstate__(self, state: Any) -> None:
        snapshots.restore(state)

    def __copy__(self) -> Self:
        return copy.deepcopy(self)  # since an operation belongs to one graph

    def __str__(self) -> str:
        return printer.Writer().text(self).removesuffix("\n")

    def __repr__(self) -> str:
        return f"<Graph of {len(self)} ops>"


def _check_distinct_variables(operation: Operation) -> None:
    """A rule sees only types, so it cannot tell that a region is given one variable twice."""
    spec = operation.spec
    for group in spec.op_class.schema.grouped(operation.inputs, spec.arity):
        handles = [x for x in group if x.dtype.referent] if isinstance(group, tuple) else []
        if len(set(handles)) < len(handles):
            raise validation_error("a region is given the same variable twice", operation.name)


def validate(graph: Graph, mesh: Mesh | None = None) -> None:
    """Raises one ValidationError that lists every independent fault in the graph.

    That includes requirements of different ops that no sizes can satisfy together. With `mesh`, it
    also checks that each sharding fits that mesh.

    >>> with gd.Graph(defer_errors=True) as graph:
    ...     y = gd.ones((2, 3)) @ gd.ones((4, 5))
    >>> gd.validate(graph)
    Traceback (most recent call last):
    graphdsl.errors.ValidationError: ...
    """
    if found := validation.faults(as_graph(graph, "validate").operations, as_mesh(mesh)):
        raise ValidationError(found)


def as_graph(graph: Graph, function: str) -> Graph:
    if not isinstance(graph, Graph):
        raise misuse(f"{function}() takes a Graph, not a {type(graph).__name__}")
    return graph
