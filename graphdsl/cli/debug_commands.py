"""The commands that show what debug ops publish."""

import contextlib
import fnmatch
import os
import time
from pathlib import Path
from typing import Annotated

import typer

from graphdsl.cli import health
from graphdsl.cli.terminal import Exit, Styles, reporting, say
from graphdsl.debug.dumps import read_dump
from graphdsl.errors import LoadError, NotFoundError
from graphdsl.ir import names
from graphdsl.ir.locations import here
from graphdsl.ir.text.printer import columns

_MARKED: Styles = {rf"^.* {health.MARK} .*$": {"fg": "red"}}


def dump(
    folder: Annotated[Path, typer.Argument(help="The folder of a file:// URL.", readable=False)],
    pattern: Annotated[str, typer.Option("--name", help="Only tensors that match this.")] = "*",
    unhealthy: Annotated[bool, typer.Option("--unhealthy", help="Only those marked.")] = False,
) -> None:
    """List the tensors in a dump, and mark those with a NaN or an infinity."""
    with reporting(folder):
        tensors = read_dump(folder)
        chosen = [
            t for t in tensors if fnmatch.filter([t.name, t.name.rpartition(":")[0]], pattern)
        ]
        if tensors and not chosen:
            hint = names.suggestion(pattern, {tensor.name for tensor in tensors})
            raise NotFoundError(here(f"no tensor's name matches {pattern!r}", hint=hint))
        rows, damaged = [], []
        for each in chosen:
            try:
                rows.append([str(each.run), *health.row(each.name, each.debug_op, each.value)])
            except LoadError as error:
                damaged += error.diagnostics
        marked = [row for row in rows if row[-1].startswith(health.MARK)]
        say(columns([["run", *health.HEADINGS], *(marked if unhealthy else rows)]), _MARKED)
        say(f"{len(marked):,} of {len(rows):,} unhealthy")
        if damaged:
            raise LoadError(damaged)


def listen(
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any that is free.")] = 6064,
    gates: Annotated[
        list[str] | None,
        typer.Option("--open", metavar="PATTERN", help="Open the gates of the tensors that match."),
    ] = None,
) -> None:
    """Serve a grpc:// URL on 127.0.0.1, and print what arrives until Ctrl-C."""
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # we report its failures ourselves
    with reporting("listen"):
        from graphdsl.debug.tfdbg.listener import Listener  # it needs an extra

        listener = Listener(
            gates or (),
            say,
            lambda key, value: say(_line(health.row(key.tensor, key.debug_op, value)), _MARKED),
        )
        with listener.serving(port) as url, contextlib.suppress(KeyboardInterrupt):
            say(f"listening on {url}")
            while True:
                time.sleep(60)
    raise typer.Exit(Exit.INTERRUPTED)


def _line(row: list[str]) -> str:
    named = zip(["", "", "", "min ", "max ", "mean ", ""], row, strict=True)
    return "".join(f"  {heading}{cell}" for heading, cell in named if cell)
