"""A converter for each op that ONNX does not define by others, written as a user's would be."""

import importlib
import pkgutil

for _each in pkgutil.iter_modules(__path__):  # they fill the table
    importlib.import_module(f"{__name__}.{_each.name}")
