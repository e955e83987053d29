"""The number that stands for each dtype in TensorFlow's files and debug summaries."""

from graphdsl.ir.types.dtypes import DATA

NUMBERS = {
    "float32": 1, "float64": 2, "int32": 3, "uint8": 4, "int16": 5, "int8": 6, "string": 7,
    "int64": 9, "bool": 10, "bfloat16": 14, "uint16": 17, "float16": 19,
    "uint32": 22, "uint64": 23, "complex64": 8, "complex128": 18,
}  # fmt: skip
BY_NUMBER = {NUMBERS[dtype.name]: dtype for dtype in DATA.members}
