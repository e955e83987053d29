"""Derives a public module's `__all__` from its imports, so that each name is listed once."""

from types import ModuleType
from typing import Any


def declare_exports(namespace: dict[str, Any], *others: str) -> None:
    """Sets `__all__` to `others` and every public name, but for private and foreign modules.

    Type checkers and editors learn the same from `import name as name`.
    """
    namespace["__all__"] = sorted(
        name
        for name, value in namespace.items()
        if (name in others or not name.startswith("_"))
        and value is not declare_exports
        and (not isinstance(value, ModuleType) or _is_public(value))
    )


def _is_public(module: ModuleType) -> bool:
    return module.__name__.startswith("graphdsl.") and hasattr(module, "__all__")
