"""What a module is for, which decides how some ops are written."""

from dataclasses import dataclass

from graphdsl.ir.mesh import Mesh


@dataclass(frozen=True)
class Target:
    standalone: bool = False
    """It holds its own weights, and has no status word."""
    precision: str | None = None
    work_between_polls: int = 0
    """The arithmetic after which a loop asks the host whether its run was cancelled."""
    has_feeds: bool = False
    """It is standalone, and needs a token for its infeeds and outfeeds."""
    mesh: Mesh | None = None
    is_tpu: bool = False
    largest_inline: int = 4096
    """Bytes. XLA compiles a larger constant far faster as an argument."""
    unroll_depthwise: bool = False
    unroll_extrema: bool = False

    @staticmethod
    def for_session(platform: str, precision: str | None, mesh: Mesh | None) -> "Target":
        work = 2 * 10**8 if platform == "cpu" else 2 * 10**11  # some tens of milliseconds at most
        return Target(
            False, precision and precision.upper(), work, mesh=mesh, is_tpu=platform == "tpu"
        )
