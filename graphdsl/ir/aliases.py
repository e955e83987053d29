"""Further names for tensors, such as those that an imported model has for them."""

from graphdsl.ir.nodes import Output


class Aliases:
    """An alias may be any text. Wherever a user names a tensor, it comes before the ops' names."""

    def __init__(self) -> None:
        self.tensors: dict[str, Output] = {}
        self._names: dict[Output, tuple[str, ...]] = {}

    def add(self, name: str, x: Output) -> None:
        """Gives `x` this name too, unless some tensor has it already."""
        if name not in self.tensors:
            self.tensors[name], self._names[x] = x, (*self.of(x), name)

    def of(self, x: Output) -> tuple[str, ...]:
        return self._names.get(x, ())
