"""The error for an optional package that is not installed."""

import contextlib
from collections.abc import Iterator

from graphdsl.errors import UnavailableError
from graphdsl.ir.locations import here


def missing(extra: str, purpose: str, package: str | None) -> UnavailableError:
    hint = f'in a clone of graphdsl, run: pip install ".[{extra}]"'
    return UnavailableError(here(f"{purpose} needs {package}, which is not installed", hint=hint))


@contextlib.contextmanager
def importing(extra: str, purpose: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise missing(extra, purpose, error.name) from None
