"""Node, through which a converter reads the node that it converts."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from graphdsl.array.reshapes import reshape
from graphdsl.formats.importer.definitions import Definition
from graphdsl.ir import names, size_tensors
from graphdsl.ir.known_values import is_plain
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.builtin import Placeholder
from graphdsl.ir.scope import current_scope
from graphdsl.ir.traversal import reachable
from graphdsl.ir.types.dtypes import INTEGER, Array
from graphdsl.ir.types.sizes.dims import Size

if TYPE_CHECKING:
    from graphdsl.formats.importer.translation import Frame

_REQUIRED: Any = object()
GIVE_SHAPES = "give the inputs' shapes, as in inputs={'x': (gd.float32, ('batch', 784))}"


class Refusal(Exception):
    """A node that cannot be converted, or not exactly."""

    def __init__(self, reason: str, hint: str = "") -> None:
        super().__init__(reason)
        self.reason, self.hint = reason, hint


class Node:
    """The TensorFlow or ONNX node being converted, which is the first argument of a converter.

    `name` is the node's name, and `type` is the name of its op. The methods read its attributes
    and what is known of its inputs. Where they cannot, they refuse the node, and `load` raises
    LoadError.
    """

    def __init__(self, definition: Definition, frame: "Frame") -> None:
        self.name, self.type = definition.name, definition.op
        self._definition, self._frame = definition, frame
        self._read: set[str] = set()
        self._after: list[Operation] = []

    @property
    def opset(self) -> int:
        """In ONNX, the version of its domain that the model uses. In TensorFlow, 0."""
        return self._frame.importer.opset(self._definition)

    @property
    def used_outputs(self) -> list[bool]:
        """In ONNX, whether the node has a name for each output, up to the last that has one."""
        return [bool(name) for name in self._definition.outputs or ()]

    def attr(self, name: str, default: Any = _REQUIRED) -> Any:
        """Returns an attribute: a number, str, DType, shape, array or function name, or a list.

        A file may leave out an attribute that has its default, so pass that as `default`. ONNX's
        own defaults are known. Without one, a missing attribute refuses the node. A shape is a
        tuple with None for each unknown size, or is None for an unknown rank.
        """
        attrs, importer = self._definition.attrs, self._frame.importer
        self._read.add(name)
        stored = attrs[name] if name in attrs else importer.default(self._definition, name)
        if stored is None and name not in attrs:
            if default is _REQUIRED:
                self.refuse(f"it lacks the attribute {name}", names.suggestion(name, attrs))
            return default
        try:
            return importer.decoded(stored)
        except ValueError as error:
            self.refuse(f"its {name} cannot be read: {error}")

    def choice(self, name: str, *supported: Any) -> Any:
        """Returns an attribute, and refuses the node unless its value is one of `supported`.

        The first of `supported` is the default.
        """
        if (value := self.attr(name, supported[0])) not in supported:
            self.refuse(f"{name}={value!r} is not supported")
        return value

    def refuse(self, reason: str, hint: str = "") -> NoReturn:
        """Stops converting this node. `load` reports `reason` and `hint` in its LoadError."""
        raise Refusal(reason, hint)

    def constant(self, x: Output) -> Array:
        """Returns the value of the input `x` as an array, worked out while the graph loads.

        The node is refused if the value depends on the feeds. The value is built into the converted
        ops, so `x` can be fed with no other.
        """
        elements = self._built_in(x)
        if elements is None or not is_plain(x, elements):
            hint = "it may follow from static sizes, or bounds such as gd.dim('n', min=2): "
            hint += GIVE_SHAPES
            if fed := _fed_behind(x):
                values = ", ".join(f"{name!r}: VALUE" for name in fed[:4])
                hint = f"make it a constant, as in inputs={{{values}}}"
            self.refuse(f"its input {x.name} must be known when the graph is loaded", hint)
        return elements

    def is_constant(self, x: Output) -> bool:
        """Returns whether `constant` would give the value of `x`. It builds nothing in."""
        return is_plain(x, self._frame.importer.knowledge.of(x))

    def known_sizes(self, x: Output) -> list[Size | None]:
        """Returns the elements of the integer tensor `x`, such as a shape, as a flat list.

        Each is an integer, a Dim, or None if it depends on the values fed. The node is refused if
        `x` does not hold integers, or if its length is not known.
        """
        if x.dtype not in INTEGER:
            self.refuse(f"its input {x.name} must hold integers, but it is {x.type}")
        elements = self._built_in(x)
        if elements is not None:
            return list(elements.ravel().tolist())
        if not isinstance(x.size, int) or x.size > 2**16:
            self.refuse(f"the length of its input {x.name} is not known", GIVE_SHAPES)
        return [None] * x.size

    def sizes(self, x: Output) -> list[Size]:
        """Returns what `known_sizes` does, but with a new Dim in place of each None.

        A run computes the value of such a Dim on the host, and fails if it is negative.
        """
        known = self.known_sizes(x)
        flat = reshape(x, len(known)) if None in known and not x.type.is_static else x
        return [
            size_tensors.measured(current_scope(), flat, position) if size is None else size
            for position, size in enumerate(known)
        ]

    def _built_in(self, x: Output) -> Array | None:
        knowledge = self._frame.importer.knowledge
        size_tensors.build_in(x, knowledge)
        return knowledge.of(x)


def _fed_behind(x: Output) -> list[str]:
    """The names of the placeholders whose values, and not only whose shapes, `x` follows from."""

    def sources(y: Output) -> Sequence[Output]:
        outer = y.op.env.stands_in_for(y)
        return (
            [outer] if outer is not None else () if y.op.op_class.READS_ONLY_SHAPES else y.op.inputs
        )

    fed = [y for y in reachable([x], sources) if y.op.is_a(Placeholder)]
    return sorted((*y.op.env.aliases.of(y), y.op.name)[0] for y in fed)
