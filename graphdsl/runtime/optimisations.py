"""Which optimisations a session uses."""

from collections.abc import Mapping

import attrs

from graphdsl.errors import InvalidArgumentError
from graphdsl.ir.locations import here


@attrs.frozen
class Optimisations:
    """A switch for each optimisation. All were measured on one CPU device, and apply only there."""

    reuse_blocks: bool = True
    quick_compile: bool = True
    unroll_depthwise: bool = True
    eigen_convolutions: bool = True
    unroll_extrema: bool = True

    @staticmethod
    def chosen(optimize: bool | Mapping[str, bool]) -> "Optimisations":
        """The switches that a session's `optimize` argument asks for."""
        names = [field.name for field in attrs.fields(Optimisations)]
        switches = dict.fromkeys(names, optimize) if isinstance(optimize, bool) else optimize
        if not isinstance(switches, Mapping) or not all(
            name in names and isinstance(is_on, bool) for name, is_on in switches.items()
        ):
            reason = (
                f"optimize is a bool, or a dict from some of {names} to bools, not {optimize!r}"
            )
            raise InvalidArgumentError(here(reason))
        return Optimisations(**switches)


NONE = Optimisations.chosen(False)
