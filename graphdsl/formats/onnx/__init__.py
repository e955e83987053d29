"""The importer of ONNX models."""
