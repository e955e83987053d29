"""What a module is for, which decides how some ops are written."""

from collections.abc import Sequence

import attrs

from graphdsl.ir.mesh import Mesh


@attrs.frozen
class Target:
    """Who will compile and run a module."""

    standalone: bool = False
    """Whether the module is exported: it holds its weights, and can count on no host or option."""
    precision: str = "highest"
    """The precision of matrix products and convolutions."""
    fast_math: bool = False
    """Whether XLA may rewrite float arithmetic."""
    work_between_polls: int = 0
    """The arithmetic after which a loop asks the host whether its run was cancelled."""
    has_ledger: bool = False
    """Whether the run may wait, so that the host must be told of the program's writes."""
    is_pure: bool = False
    """Whether a standalone module leaves without JAX, and so can have none of its code."""
    has_token: bool = False
    """Whether a standalone module needs a token, to order its infeeds and outfeeds."""
    gives_status: bool = False
    """Whether a standalone module's last result is the number of the check that failed, or 0."""
    asserts_sizes: bool = True
    """Whether refining a module with `?` in its types fails at sizes that break a requirement."""
    omits_constants: bool = False
    """Whether a standalone module is only for reading, and lacks the elements of long constants."""
    weight_names: Sequence[str] = ()
    """The constants that a standalone module takes as its last arguments."""
    mesh: Mesh | None = None
    is_tpu: bool = False
    is_cpu: bool = False
    largest_inline: int = 4096
    """Bytes. XLA compiles a larger constant far faster as an argument."""
    unroll_depthwise: bool = False
    unroll_extrema: bool = False
    weights_on_left: bool = False

    @staticmethod
    def for_session(platform: str, precision: str, mesh: Mesh | None, fast_math: bool) -> "Target":
        work = 2 * 10**8 if platform == "cpu" else 2 * 10**11  # some tens of milliseconds at most
        is_tpu, is_cpu = platform == "tpu", platform == "cpu"
        return Target(False, precision, fast_math, work, mesh=mesh, is_tpu=is_tpu, is_cpu=is_cpu)
