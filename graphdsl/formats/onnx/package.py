"""The `onnx` package, which is an extra."""

from graphdsl import extras

with extras.importing("onnx", "reading an ONNX model"):
    import onnx
    import onnx.inliner
    import onnx.version_converter

__all__ = ["onnx"]
