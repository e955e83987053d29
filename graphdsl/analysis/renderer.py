"""Drawing, which has Graphviz's `dot` render a picture."""

import subprocess

import attrs

from graphdsl.errors import (
    DeadlineExceededError,
    InternalError,
    InvalidArgumentError,
    UnavailableError,
)
from graphdsl.formats import disk
from graphdsl.ir.locations import here, printable

_RENDERED = (".svg", ".png", ".pdf")
_SHRUNK = b"too large for cairo-renderer bitmaps"  # Graphviz warns so, and still succeeds


@attrs.frozen
class Drawing:
    """A picture, as Graphviz's DOT text. A notebook shows it as SVG."""

    dot: str

    def svg(self, timeout: float | None = None) -> str:
        """Returns the picture as SVG text, which Graphviz's `dot` program renders.

        A missing `dot` is an UnavailableError. Taking more than `timeout` seconds is a
        DeadlineExceededError.
        """
        return self._render("svg", timeout).decode()

    def save(self, path: disk.PathLike, timeout: float | None = None) -> None:
        """Writes the picture to `path`, whose suffix is `.dot`, `.gv`, `.svg`, `.png` or `.pdf`.

        The first two need no Graphviz. The others are rendered, with `timeout` as in `svg`. A
        picture that is too large for a PNG is an InvalidArgumentError.
        """
        file = disk.as_path(path)
        if (suffix := file.suffix.lower()) not in (".dot", ".gv", *_RENDERED):
            reason = f"{str(file)!r} must end in .dot, {', '.join(_RENDERED)}"
            raise InvalidArgumentError(here(reason))
        content = self._render(suffix[1:], timeout) if suffix in _RENDERED else self.dot.encode()
        disk.write_bytes(file, content)

    def _render(self, kind: str, timeout: float | None) -> bytes:
        if not isinstance(timeout, int | float | None):
            raise InvalidArgumentError(here(f"a timeout is a number of seconds, not {timeout!r}"))
        try:
            command = ["dot", f"-T{kind}"]
            done = subprocess.run(
                command, input=self.dot.encode(), capture_output=True, timeout=timeout, check=False
            )
        except OSError:
            hint = "install it, as with `apt install graphviz`, or save the picture as .dot"
            raise UnavailableError(here("Graphviz's `dot` was not found", hint=hint)) from None
        except subprocess.TimeoutExpired:
            reason = f"Graphviz took more than {timeout} seconds"
            raise DeadlineExceededError(here(reason, hint="draw to a smaller depth")) from None
        if _SHRUNK in done.stderr:
            reason = "the picture is too large for a PNG, which Graphviz keeps within 32,767 pixels"
            hint = "save it as .svg, which has no such limit, or draw to a smaller depth"
            raise InvalidArgumentError(here(reason, hint=hint))
        if done.returncode:
            problem = printable(done.stderr.decode(errors="replace").strip()[:300])
            raise InternalError(here(f"Graphviz could not draw the graph: {problem}"))
        return done.stdout

    def _repr_svg_(self) -> str:
        return self.svg()

    def __str__(self) -> str:
        return self.dot
