"""Reads the statements of the text form into a graph."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

from graphdsl.errors import Diagnostic, LoadError, NotFoundError, ValidationError
from graphdsl.formats.text import expressions, undefined
from graphdsl.formats.text.scanner import Scanner
from graphdsl.ir import names, size_tensors
from graphdsl.ir.check import validation
from graphdsl.ir.graph import Graph
from graphdsl.ir.locations import attributed_to
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.builtin import Const, Source
from graphdsl.ir.opdef.fields import OpField
from graphdsl.ir.opdef.op import Op, registry, unchecked
from graphdsl.ir.opdef.signature import Spec, spec_of
from graphdsl.ir.operands import lift, prepare
from graphdsl.ir.regions import MOST_DEPTH, Region, RegionAttr
from graphdsl.ir.scope import Scope
from graphdsl.ir.text import literals, printer
from graphdsl.ir.types.dtypes import INTEGER, Array
from graphdsl.ir.types.sizes import algebra
from graphdsl.ir.types.sizes.dims import Condition, Size, equal, named_size, to_poly
from graphdsl.ir.types.sizes.facts import union
from graphdsl.ir.types.sizes.polynomial import Poly

_HEADER = re.compile(rf"{printer.MAGIC}[ \t]+([0-9]{{1,9}})")
_CLOSING_MARK = re.compile(rf"{printer.CLOSING_MARK}(?=[ \t\r]*(?:[#\n]|\Z))")
_NAME = re.compile(names.PATH)
_OUTPUT = re.compile(rf"{names.PATH}(?::[0-9]+)?")
_TYPE = r"\w++\[[^\[\]\n]*+\]"
_TYPES = re.compile(rf"{_TYPE}|\((?:{_TYPE}(?:, {_TYPE})*+)?\)")
_KEYWORD = re.compile(r"(\w++)[ \t]*=")
_NUMBER = re.compile(rf"(?:{literals.FRACTION}|-?{expressions.INTEGER})(?![\w./:-])")
_COMPLEX = re.compile(rf"{literals.COMPLEX}(?![\w./:-])")
_AFTER = re.compile(r"after[ \t]")
_DEVICE = re.compile(r"on[ \t]+device[ \t]")
_BUILT_IN = re.compile(r"built[ \t]+in\b")
_FROM = re.compile(r"from\b")
_WITH = re.compile(r"with\b")
_AS = re.compile(r"as\b")
_ORDINAL = re.compile(expressions.INTEGER)
_NONE = re.compile(r"None(?![\w./:-])")
_REGION = re.compile(rf"region[ \t]+({names.PATH})")
_SIZE = re.compile(r"size[ \t]++(?![:=])")
_SIZE_NAME = re.compile(r"[^\s(#]++")
_BOUND = re.compile(r"(min|max|multiple_of)[ \t]*=")
_RETURN = re.compile(r"return(?![\w./-]|[ \t]*[:=])")
_REGION_NAME = re.compile(rf"@({names.PATH})")
_MOST_MISMATCHES = 100


class Reader:
    """Parses the text form into a graph that defers its errors.

    `stored` gives a tensor that the file keeps beside the text, or raises LookupError.
    """

    def __init__(
        self, text: str, file: str, check_types: bool, stored: Callable[[str], Array] | None = None
    ) -> None:
        self._scan = Scanner(text, file)
        self._expressions = expressions.Expressions(
            self._scan, self._axis_of, self._element_of, self._size_named, stored
        )
        self._graph = Graph(defer_errors=True)
        """The graph, or the region in it that is being read."""
        self._around: list[Graph] = []
        self._regions: dict[str, Region] = {}
        self._names: dict[str, Operation] = {}
        self._check_types = check_types
        self._mismatches: list[Diagnostic] = []
        self._uncertain: set[Operation] = set()  # ops at or after a fault: types are guesses
        self._with_literals: set[Graph] = set()
        self._version = 1
        self._shortened: set[Operation] = set()  # whose types a file of version 1 has in full

    def read(self) -> Graph:
        scan = self._scan
        wanted = f"'{printer.MAGIC} 1' or '{printer.MAGIC} {printer.VERSION}' as the first line"
        header = scan.need(_HEADER, wanted)
        if not 1 <= int(header[1]) <= printer.VERSION:
            reason = f"the format is version {header[1]}, but this graphdsl reads up to"
            raise scan.error(
                f"{reason} {printer.VERSION}", header.start(1), ["hint: upgrade graphdsl"]
            )
        self._version = int(header[1])
        scan.end_line()
        while self._around or not scan.take(_CLOSING_MARK):
            if match := scan.take(_REGION):
                self._open_region(match[1], match.start(1))
            elif scan.take(_SIZE):
                self._size_statement()
            elif self._around and (
                scan.take(_RETURN) or _CLOSING_MARK.match(scan.text, scan.position)
            ):
                self._close_region()
            else:
                self._statement()
            scan.end_line()
        scan.end_line()
        if not scan.is_done:
            raise scan.unexpected(f"nothing after '{printer.CLOSING_MARK}'")
        if self._mismatches:
            found = self._mismatches + validation.faults(self._graph.operations)
            raise LoadError(sorted(found, key=lambda each: each.line))
        return self._graph

    def _size_statement(self) -> None:
        """Reads what follows `size`: a short name's definition, or a name with its bounds."""
        scan, start = self._scan, self._scan.position
        scan.op_name = ""
        if match := scan.take(expressions.SHORT_NAME):
            if not scan.skip("="):
                raise scan.unexpected("'='")
            self._expressions.define(match[0], start)
            return
        name, bounds = scan.need(_SIZE_NAME, "a size's name")[0], dict[str, int]()

        def bound() -> None:
            at, keyword = scan.position, scan.need(_BOUND, "min=, max= or multiple_of=")[1]
            if keyword in bounds:
                raise scan.error(f"{keyword} is given twice", at)
            bounds[keyword] = int(scan.need(_ORDINAL, "an integer from 0 up")[0])

        if not scan.is_at("("):
            raise scan.unexpected("'('", ["hint: bounds are written as in size n(min=1, max=8)"])
        scan.listed("()", bound)
        try:
            with attributed_to(scan.location(start)):
                ends = bounds.get("min", 0), bounds.get("max"), bounds.get("multiple_of", 1)
                self._graph.size_names.declare(named_size(name, *ends).poly.atoms[0])
        except ValidationError as error:
            raise scan.error(error.diagnostics[0].headline, start) from None

    def _size_named(self, name: str) -> Poly:
        if (size := self._graph.named_sizes.get(name)) is not None:
            return to_poly(size)
        declared = self._graph.size_names.declared.get(name)
        return Poly.of(declared) if declared else algebra.symbol(name)

    def _element_of(self, name: str, index: int, at: int) -> Size:
        x = self._output(name, at)
        is_sizes = (
            x.dtype in INTEGER
            and x.type.is_static
            and index < int(x.size or 0) <= size_tensors.MOST_ELEMENTS
        )
        if not is_sizes or size_tensors.known(x)[index] is None:
            reason = (
                f"{name} is {x.type}, and has no element {index} that shapes and constants give"
            )
            raise self._scan.error(reason, at)
        return size_tensors.element(self._graph.scope, x, index)

    def _open_region(self, name: str, at: int) -> None:
        if name in self._regions:
            raise self._scan.error(f"there is already a region called {name!r}", at)
        if len(self._around) == MOST_DEPTH:
            raise self._scan.error(f"regions nest at most {MOST_DEPTH} deep", at)
        self._graph.root.scope.names.reserve(name)
        self._around.append(self._graph)
        self._graph = self._regions[name] = Region(self._graph, name)

    def _close_region(self) -> None:
        scan, region = self._scan, self._graph
        assert isinstance(region, Region)
        if _CLOSING_MARK.match(scan.text, scan.position):
            raise scan.unexpected(f"'return', which ends the region {region.name!r}")
        results: list[Output] = []
        while scan.skip(",") if results else not scan.is_at("\n"):
            results.append(lift(region.scope, self._operand(), None, region.name))
        region.close(results)
        self._graph = self._around.pop()

    def _region(self) -> Region:
        match = self._scan.need(_REGION_NAME, "a region, written @name")
        region = self._regions.get(match[1])
        if region is None or region.is_open:
            raise self._scan.error(
                f"no region called {match[1]!r} is finished above", match.start()
            )
        return region

    def _statement(self) -> None:
        scan, start = self._scan, self._scan.position
        name = scan.need(_NAME, f"an op's name or '{printer.CLOSING_MARK}'")[0]
        scan.op_name = self._graph.scope.names.prefix + name
        if scan.op_name in self._names:
            line = self._names[scan.op_name].line
            raise scan.error(f"there is already an op of this name, at line {line}", start)
        types_at = types_text = None
        if scan.skip(":"):
            types_at = scan.position
            # Types as we write them are compared as text, which spares reading their sizes.
            if match := scan.take(_TYPES):
                types_text = match[0]
            else:
                self._types(types_at)
        if not scan.skip("="):
            raise scan.unexpected("'='")
        op_class, arguments = self._call(types_at)
        scope, is_built_in = self._clauses(), scan.take(_BUILT_IN)
        try:
            with attributed_to(scan.location(start)):
                scope = self._origin(scope)
                operation = scope.apply(
                    *self._prepared(scope, unchecked(op_class, (), arguments)), name
                )
        except ValidationError as error:
            fault = error.diagnostics[0]
            hints = [line.strip() for line in fault.message.splitlines() if "  hint: " in line]
            raise scan.error(fault.headline, start, hints) from None
        if scan.take(_AS):
            self._aliases(operation)
        if is_built_in:
            self._graph.built_in.add(operation)
        self._names[operation.name], uncertain = operation, self._uncertain
        if operation.signature.fault or (
            uncertain and any(x.op in uncertain for x in operation.inputs)
        ):
            uncertain.add(operation)
        elif types_at and self._check_types and types_text != printer.result_types(operation):
            self._check(operation, types_at)

    def _prepared(self, scope: Scope, op: Op) -> tuple[Spec, tuple[Output, ...]]:
        if type(op) is Const and op.value.flags.c_contiguous:
            # Nobody else has the array, so it needs no copy, and those who name it can share it.
            op.value.flags.writeable = False
            return spec_of(Const, {"value": op.value}), ()
        return prepare(scope, op)

    def _call(self, types_at: int | None) -> tuple[type[Op], dict[str, Any]]:
        scan = self._scan
        match = scan.need(_NAME, "an op's type")
        op_class = registry.get(match[0])
        if not scan.is_at("("):
            raise scan.unexpected("'('", ["hint: an op is written as a call, such as Add(x, 1)"])
        if op_class is None:
            hint = names.suggestion(match[0], registry) or "import the module that defines it first"
            raise scan.error(
                f"there is no op of type {match[0]!r}", match.start(), [f"hint: {hint}"]
            )
        schema, start = op_class.schema, scan.position
        arguments: dict[str, Any] = {}
        by_position = iter([f for f in schema.inputs if not f.annotation.IS_KEYWORD] + schema.attrs)

        def argument() -> None:
            at, keyword = scan.position, scan.take(_KEYWORD)
            field = schema.fields.get(keyword[1]) if keyword else next(by_position, None)
            if field is None or field.name in arguments or field.name not in schema.call.parameters:
                twice = " twice" * bool(field and field.name in arguments)
                which = f"{keyword[1]!r}{twice}" if keyword else "this many arguments"
                reason = f"{op_class.OP_NAME} does not take {which}"
                raise scan.error(reason, at, [f"hint: it takes {schema.call}"])
            arguments[field.name] = self._argument(field)

        scan.listed("()", argument)
        if issubclass(op_class, Const | Source):
            types = self._types_again(types_at) if types_at else []
            declared = types[0] if types else None
            if op_class is Const and "value" in arguments:
                arguments["value"] = self._expressions.array(
                    arguments["value"], declared, start + 1
                )
            elif issubclass(op_class, Source) and declared:
                arguments = {"dtype": declared[0], "shape": declared[1]} | arguments
        return op_class, arguments

    def _argument(self, field: OpField) -> Any:
        if field.annotation is RegionAttr:
            return self._region()
        if not field.is_input:
            return self._expressions.value(field.holds_dtypes)
        if field.annotation.IS_OPTIONAL and self._scan.take(_NONE):
            return None
        return (
            self._scan.listed("[]", self._operand) if field.annotation.IS_LIST else self._operand()
        )

    def _operand(self) -> Output | complex:
        scan, start = self._scan, self._scan.position
        pair = _COMPLEX.match(scan.text, start)
        if pair and self._graph.scope.names.prefix + pair[0] in self._names:
            pair = None  # an op may be called 1-2j
        if number := pair or _NUMBER.match(scan.text, start):
            if self._graph not in self._with_literals:  # they must not take a later line's name
                self._with_literals.add(self._graph)
                for name in self._literal_like:
                    self._graph.scope.names.reserve(name)
            scan.move_to(number.end())
            if pair:
                return complex(float(pair["real"]), float(pair["imag"]))
            return int(number[0]) if number[0].lstrip("-").isdigit() else float(number[0])
        name = scan.need(_OUTPUT, "the name of a tensor")[0]
        if scan.is_at("("):
            raise scan.error("calls do not nest: give this one a line and a name of its own", start)
        return self._output(name, start)

    @functools.cached_property
    def _literal_like(self) -> set[str]:
        return {
            name for name, _ in undefined.definitions(self._scan.text) if name.startswith("Const")
        }

    def _operation(self, path: str, at: int) -> Operation:
        name = self._graph.scope.names.prefix + path
        if name in self._graph and name in self._names:  # a literal has a name, but no line
            return self._names[name]
        if any(graph.scope.names.prefix + path in graph for graph in self._around):
            reason = f"{path!r} is outside the region, which must take it as a Parameter"
            raise self._scan.error(reason, at)
        raise undefined.error(self._scan, path, at, self._graph)

    def _output(self, name: str, at: int, operation: Operation | None = None) -> Output:
        path, colon, index = name.partition(":")
        operation = operation or self._operation(path, at)
        assert isinstance(operation.env, Graph)
        try:
            return operation.env.output(operation.name + colon + index)
        except NotFoundError as error:
            if operation in self._uncertain and (
                found := validation.faults(operation.env.operations)
            ):
                raise LoadError(found) from None
            reason = error.diagnostics[0].headline.removeprefix(f"{operation.name}: ")
            raise self._scan.error(reason, at) from None

    def _axis_of(self, name: str, axis: int, at: int) -> Size | None:
        """Unlike a tensor, a size goes by its op's full name, and is seen inside regions."""
        op_name = name.partition(":")[0]
        if op_name == self._scan.op_name:
            return None
        is_in_sight = any(op_name in graph for graph in (self._graph, *self._around))
        if not is_in_sight or op_name not in self._names:
            raise self._scan.error(f"no op above is called {op_name!r}", at)
        x = self._output(name, at, self._names[op_name])
        if axis >= (x.rank or 0):
            raise self._scan.error(f"{name} is {x.type}, which has no axis {axis}", at)
        return x.shape[axis]

    def _clauses(self) -> Scope:
        scan, scope = self._scan, self._graph.scope
        if scan.take(_AFTER):
            earlier: list[Operation] = []
            while not earlier or scan.skip(","):
                match = scan.need(_NAME, "an op's name")
                earlier.append(self._operation(match[0], match.start()))
            scope = scope.with_control_dependencies(earlier)
        if scan.take(_DEVICE):
            scope = scope.with_device(int(scan.need(_ORDINAL, "a device's number from 0 up")[0]))
        return scope

    def _origin(self, scope: Scope) -> Scope:
        """The scope with the location and the metadata that a statement ends with."""
        scan = self._scan
        if scan.take(_FROM):
            at, place = scan.position, scan.json()
            if not isinstance(place, list) or len(place) != 2:
                raise scan.error('a location is written as in from ["model.txt", 12]', at)
            scope = scope.with_location(*place)
        if scan.take(_WITH):
            at, values = scan.position, scan.json()
            if not isinstance(values, dict):
                raise scan.error('metadata is written as in with {"layer": 3}', at)
            scope = scope.with_metadata(**values)
        return scope

    def _aliases(self, operation: Operation) -> None:
        at, given = self._scan.position, self._scan.json()
        lists = given if isinstance(given, list) else [given]
        if len(lists) > len(operation.outputs) or not all(
            isinstance(each, list) and all(isinstance(name, str) for name in each) for each in lists
        ):
            raise self._scan.error('aliases are a list for each result, as in as [["x.1"]]', at)
        for x, aliases in zip(operation.outputs, lists, strict=False):
            for name in aliases:
                self._graph.aliases.add(name, x)

    def _types(self, at: int) -> Sequence[expressions.OpField]:
        scan, read = self._scan, self._expressions.declared
        scan.position = at
        return scan.listed("()", read) if scan.is_at("(") else [read()]

    def _types_again(self, at: int) -> Sequence[expressions.OpField]:
        position = self._scan.position
        types = self._types(at)
        self._scan.position = position
        return types

    def _check(self, operation: Operation, at: int) -> None:
        types = self._types_again(at)
        if len(types) != len(operation.outputs) or not all(
            map(self._fits, types, operation.outputs)
        ):
            self._uncertain.add(operation)
            reason = f"the result is {printer.result_types(operation)}, not the type written here"
            notes = ["hint: correct the type, or leave it out"]
            if len(self._mismatches) < _MOST_MISMATCHES:
                self._mismatches += self._scan.error(reason, at, notes).diagnostics

    def _fits(self, declared: expressions.OpField, x: Output) -> bool:
        dtype, shape = declared
        if shape is None:
            return dtype is x.dtype
        return (dtype, len(shape)) == (x.dtype, x.rank) and all(
            written is None or written == size or self._is_longer_form(written, size, x.op)
            for written, size in zip(shape, x.shape, strict=True)
        )

    def _is_longer_form(self, written: Size, size: Size, operation: Operation) -> bool:
        """Whether `written` may stand for `size`. Version 1 need not use all that is known."""
        if self._version > 1 or (isinstance(written, int) and isinstance(size, int)):
            return False
        if self._was_inferred_otherwise(written, size, operation):
            self._shortened.add(operation)
            return True
        return False

    def _was_inferred_otherwise(self, written: Size, size: Size, operation: Operation) -> bool:
        if any(x.op in self._shortened for x in operation.inputs) or operation.spec.regions:
            return True
        if to_poly(written).has_choice or "?" in f"{written} {size}":
            return True
        same, own = equal(written, size), operation.signature.facts
        is_implied = isinstance(same, Condition) and union(operation.facts, own).implies(
            same.clause
        )
        return is_implied or operation.facts.simplified(own.simplified(written)) == size
