"""Reads the sizes, types and attribute values of the text form."""

import base64
import json
import math
import re
from collections.abc import Callable
from typing import Any

from graphdsl.formats import arrays
from graphdsl.formats.text.scanner import Scanner
from graphdsl.ir import names
from graphdsl.ir.text import literals
from graphdsl.ir.types.dtypes import Array, DType, as_dtype
from graphdsl.ir.types.sizes import algebra
from graphdsl.ir.types.sizes.dims import Dim, Size, to_poly
from graphdsl.ir.types.sizes.polynomial import Poly

MOST_TERMS = 1000  # in a product of sizes, once it is multiplied out
MOST_DIGITS = 400
_MOST_FACTORS = 64
_MOST_ARGUMENTS = {"": 1, "min": MOST_TERMS, "max": MOST_TERMS, "broadcast": math.inf}

INTEGER = rf"[0-9]{{1,{MOST_DIGITS}}}+(?![0-9])"
_LETTER = r"[^\x00-/:-@\[-^`{-\x7f\s]"  # as wide as Python's identifiers, which then decide

_FLOAT = re.compile(rf"{literals.FRACTION}(?!{_LETTER})")
_COMPLEX = re.compile(rf"{literals.COMPLEX}(?!{_LETTER})")
_INTEGER = re.compile(INTEGER)
_LONE_INTEGER = re.compile(rf"-?{INTEGER}(?= *[,:\])])")
_WORD = re.compile(rf"{_LETTER}++")
_KEYWORD = re.compile(rf"(?:None|True|False)(?!{_LETTER})|\.\.\.")
_KEYWORDS = {"None": None, "True": True, "False": False, "...": ...}
_STRING = re.compile(r'"(?:[^"\\\n]++|\\.)*+"')
_BASE64 = re.compile(r'base64"([^"\n]*+)"')
_STORED = re.compile(r"stored(?= *\")")
_ARRAY = re.compile(r"array(?=\()")
_FUNCTION = re.compile(r"(?:min|max|broadcast)(?=\()")
_AXIS_OF = re.compile(rf"\?({names.PATH}(?::[0-9]+)?)\.([0-9]{{1,2}})(?![0-9])")
_ELEMENT_OF = re.compile(rf"%({names.PATH}(?::[0-9]+)?)\.([0-9]{{1,4}})(?![0-9])")
SHORT_NAME = re.compile(r"\$[0-9]{1,9}+")
_ANY_SIZE = re.compile(r"(?:\?|None)(?= *[,\]])")
_ANY_RANK = re.compile(r"\[ *\.\.\. *\]")
_PRODUCT = re.compile(r"\*|//|%")
_SIGN = re.compile(r"[+-]")

OpField = tuple[DType, tuple[Size | None, ...] | None]
"""A type as it is written: None stands for any size, or any rank."""


class Expressions:
    """Parses sizes, types and attribute values at a scanner's position.

    `axis_of` gives the size that `?name.axis` means, or None for a result of the op being read.
    `element_of` gives what stands for `%name.index`, and `size_named` what a size's name means.
    """

    def __init__(
        self,
        scanner: Scanner,
        axis_of: Callable[[str, int, int], Size | None],
        element_of: Callable[[str, int, int], Size],
        size_named: Callable[[str], Poly],
        stored: Callable[[str], Array] | None,
    ) -> None:
        self._scan, self._axis_of, self._stored = scanner, axis_of, stored
        self._element_of, self._size_named = element_of, size_named
        self._short_names: dict[str, Poly] = {}

    def define(self, short_name: str, at: int) -> None:
        """Parses the size that a name such as `$1` stands for from here on."""
        if short_name in self._short_names:
            raise self._scan.error(f"{short_name} is defined twice", at)
        found = self._size()
        assert found is not None
        self._short_names[short_name] = size = to_poly(found)
        self._check_size(size, Poly.of(1), at)

    def value(self, dtypes: bool = False) -> Any:
        """Parses any value. A word in it is a dtype if `dtypes`, and otherwise a size."""
        scan = self._scan
        parts = [None if scan.is_at(":") else self._item(dtypes)]
        while len(parts) < 3 and scan.skip(":"):
            parts.append(None if scan.is_at((":", ",", "]", ")")) else self._item(dtypes))
        return slice(*parts) if parts[1:] else parts[0]

    def _item(self, dtypes: bool) -> Any:
        scan, start = self._scan, self._scan.position
        if match := scan.take(_LONE_INTEGER):
            return int(match[0])
        if match := scan.take(_COMPLEX):
            return complex(float(match["real"]), float(match["imag"]))
        if match := scan.take(_FLOAT):
            return float(match[0])
        if scan.is_at("["):
            return tuple(scan.listed("[]", lambda: self.value(dtypes)))
        if scan.is_at('"'):
            return self._string()
        if match := scan.take(_KEYWORD):
            return _KEYWORDS[match[0]]
        if match := scan.take(_BASE64):
            try:
                return base64.b64decode(match[1], validate=True)
            except ValueError as error:
                raise scan.error(f"this is not base64: {error}", start) from None
        if match := scan.take(_ELEMENT_OF):
            return self._element_of(match[1], int(match[2]), start)
        if scan.take(_STORED):
            if self._stored is None:
                raise scan.error("only a .safetensors file has stored tensors", start)
            try:
                return self._stored(self._string())
            except LookupError as error:
                raise scan.error(error.args[0], start) from None
        if scan.take(_ARRAY):
            readers = iter([self.declared, self.value])
            parts = scan.listed("()", lambda: next(readers, self.value)())
            if len(parts) != 2:
                raise scan.error("an array is written as array(type, elements)", start)
            return self.array(parts[1], parts[0], start)
        return self._dtype() if dtypes else self._size()

    def _string(self) -> str:
        match = self._scan.need(_STRING, "a string that ends on its line")
        try:
            text: str = json.loads(match[0], strict=False)
        except json.JSONDecodeError as error:
            reason = "a string's escapes are those of JSON, and this is not one"
            raise self._scan.error(reason, match.start() + error.pos) from None
        return text

    def array(self, value: Any, declared: OpField | None, at: int) -> Array:
        try:
            return arrays.typed(value, *(declared or (None, None)))
        except ValueError as error:
            raise self._scan.error(f"this cannot be the constant: {error}", at) from None

    def declared(self) -> OpField:
        scan, dtype = self._scan, self._dtype()
        if scan.take(_ANY_RANK):
            return dtype, None
        sizes = scan.listed("[]", lambda: None if scan.take(_ANY_SIZE) else self._size(own=True))
        return dtype, tuple(sizes)

    def _dtype(self) -> DType:
        match = self._scan.need(_WORD, "a dtype")
        try:
            dtype = as_dtype(match[0])
        except TypeError as error:
            raise self._scan.error(str(error), match.start()) from None
        if dtype.name != match[0]:  # such as NumPy's "float", which is not what `float` means here
            raise self._scan.error(f"write {dtype} or another dtype in full", match.start())
        return dtype

    def _size(self, own: bool = False) -> Size | None:
        scan, start = self._scan, self._scan.position
        if own and (match := scan.take(_AXIS_OF)):
            if self._axis_of(match[1], int(match[2]), start) is None:
                return None
            scan.move_to(start)
        try:
            poly = self._sum()
        except ZeroDivisionError:
            raise scan.error("this size divides by zero", start) from None
        return Dim(poly) if poly.constant is None else poly.constant

    # No solver runs on what follows: a size that we wrote is in its normal form already.
    def _sum(self) -> Poly:
        terms = list(self._product().terms)
        while sign := self._scan.take(_SIGN):
            terms += (self._product() * (1 if sign[0] == "+" else -1)).terms
        return Poly(terms)

    def _product(self) -> Poly:
        scan, left = self._scan, self._factor()
        while sign := scan.take(_PRODUCT):
            right = self._factor()
            self._check_size(left, right, sign.start())
            if sign[0] == "*":
                left *= right
            else:
                quotient = algebra.divide(left, right)
                left = quotient if sign[0] == "//" else left - right * quotient
        return left

    def _check_size(self, left: Poly, right: Poly, at: int) -> None:
        """Limits a size's length, or a short text could stand for one that fills the memory."""
        degree = sum(len(each.terms[0][0]) for each in (left, right) if each.terms)
        scaled = right.constant is not None or left.constant is not None
        long = len(left.terms) * len(right.terms) > MOST_TERMS and not scaled
        heavy = left.weight + right.weight > 100 * MOST_TERMS
        if long or heavy or degree > _MOST_FACTORS or left.bits + right.bits > 4 * MOST_DIGITS:
            raise self._scan.error("this size is too large an expression", at)

    def _factor(self) -> Poly:
        sign = -1 if self._scan.skip("-") else 1
        return self._atom() * sign

    def _atom(self) -> Poly:
        scan, start = self._scan, self._scan.position
        if match := scan.take(_INTEGER):
            return Poly.of(int(match[0]))
        if match := scan.take(_AXIS_OF):
            if (size := self._axis_of(match[1], int(match[2]), start)) is None:
                raise scan.error("an op cannot use a size of its own result", start)
            return to_poly(size)
        if match := scan.take(SHORT_NAME):
            if match[0] not in self._short_names:
                raise scan.error(f"no line above defines the size {match[0]}", start)
            return self._short_names[match[0]]
        function = match[0] if (match := scan.take(_FUNCTION)) else ""
        if scan.is_at("("):
            args = scan.listed("()", self._sum)
            if not 0 < len(args) <= _MOST_ARGUMENTS[function]:
                notes = [] if function else ["hint: a list is written [a, b]"]
                raise scan.error(f"these brackets cannot hold {len(args)} sizes", start, notes)
            if function == "broadcast":
                return algebra.broadcast(args)
            return algebra.extremum("min" if function == "min" else "max", args)
        word = scan.need(_WORD, "a value" + " (a string has double quotes)" * scan.is_at("'"))[0]
        if word.isdigit():
            raise scan.error(f"an integer has at most {MOST_DIGITS} digits, from 0 to 9", start)
        if not word.isidentifier() or word in ("None", "True", "False", "nan", "inf"):
            raise scan.error(f"{word[:40]!r} cannot name a size", start)
        return self._size_named(word)
