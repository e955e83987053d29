"""What an editor shows for the public names, and the examples in those docstrings."""

import doctest
import importlib
import inspect
from pathlib import Path

import numpy as np
import pytest
from test_public_names import LISTED, exported

import graphdsl as gd

PACKAGE = Path(gd.__file__).parent
WITH_EXAMPLES = [
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted(PACKAGE.rglob("*.py"))
    if ">>> " in path.read_text()
]


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_the_examples_in_a_module(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    outcome = doctest.testmod(
        importlib.import_module(name),
        globs={"gd": gd, "np": np, "__name__": "__main__"},
        optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE,
    )
    assert outcome.attempted and not outcome.failed


def test_every_public_function_class_and_method_has_a_docstring():
    named = exported()
    for path in LISTED:
        owner, _, member = path.partition("(")[0].rpartition(".")
        if inspect.isclass(named.get(owner)) and not member.startswith("_"):
            named[path] = inspect.getattr_static(named[owner], member, None)
    definitions = (type, type(exported), property, classmethod, staticmethod)
    lacking = [
        p for p, value in named.items() if isinstance(value, definitions) and not value.__doc__
    ]
    assert lacking == []
