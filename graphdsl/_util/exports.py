"""Derives a public module's `__all__` from its imports, so that each name is listed once."""

from types import ModuleType
from typing import Any


def declare_exports(namespace: dict[str, Any], *others: str) -> None:
    """Sets `__all__` to `others` and every public name, but for modules that have no `__all__`.

    Type checkers and editors learn the same from `import name as name`.
    """
    namespace["__all__"] = sorted(
        name
        for name, value in namespace.items()
        if (name in others or not name.startswith("_"))
        and value is not declare_exports
        and (not isinstance(value, ModuleType) or hasattr(value, "__all__"))
    )
