"""Which optimisations a session uses, and the cache of compiled programs."""

from collections.abc import Mapping

import attrs

from graphdsl.errors import InvalidArgumentError
from graphdsl.formats import disk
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


def use_compile_cache(folder: disk.PathLike) -> None:
    """Keeps compiled programs in `folder`, so that a later process need not compile them again.

    This turns on JAX's own cache, for the whole process. The files hold machine code, which JAX
    runs: use only a folder that nobody else can write to.
    """
    from graphdsl.runtime.xla import link  # it imports JAX

    path = disk.as_path(folder).absolute()
    with disk.writing(path):
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    link.cache_programs_in(str(path))
