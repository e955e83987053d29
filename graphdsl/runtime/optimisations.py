"""Which optimisations a session uses."""

from collections.abc import Collection

import attrs


@attrs.frozen
class Optimisations:
    """A switch for each optimisation. All were measured on one CPU device, and apply only there."""

    reuse_blocks: bool = True
    quick_compile: bool = True
    unroll_depthwise: bool = True
    eigen_convolutions: bool = True
    unroll_extrema: bool = True
    weights_on_left: bool = True

    @staticmethod
    def only(names: Collection[str]) -> "Optimisations":
        return Optimisations(**{name: name in names for name in NAMES})


NAMES = tuple(attrs.fields_dict(Optimisations))
NONE = Optimisations.only(())
