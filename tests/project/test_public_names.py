"""Programs rely on these names and arguments, so each change to them is made on purpose.

A line of the list may gain an optional argument, but none may go. Of a class's members, the list
has those that the manual describes.
"""

import importlib
import inspect
from pathlib import Path

LISTED = set(Path(__file__).with_name("public_names.txt").read_text().splitlines())
MODULES = [
    "",
    "data",
    "debug",
    "embedding",
    "extend",
    "fft",
    "linalg",
    "nn",
    "ops",
    "optimizers",
    "random",
    "rules",
    "testing",
]


def described(path, value):
    function = value.__init__ if inspect.isclass(value) else value
    if not inspect.isfunction(function) or ".ops." in path:  # the samples hold each op's fields
        return path
    bare = [
        each.replace(
            annotation=each.empty, default=each.empty if each.default is each.empty else ...
        )
        for each in inspect.signature(function).parameters.values()
    ]
    return path + str(inspect.Signature(bare)).replace("Ellipsis", "...")


def exported():
    modules = (importlib.import_module(f"graphdsl.{name}".rstrip(".")) for name in MODULES)
    return {f"{m.__name__}.{name}": getattr(m, name) for m in modules for name in m.__all__}


def members():
    classes = {path: value for path, value in exported().items() if inspect.isclass(value)}
    return {
        described(f"{path}.{name}", member)
        for path, value in classes.items()
        for name, member in inspect.getmembers_static(value)
    }


def test_the_public_names_are_those_listed():
    names = {described(*each) for each in exported().items()}
    assert sorted(names - LISTED) == [], "these are new or changed"
    assert sorted(LISTED - names - members()) == [], "these are gone"
