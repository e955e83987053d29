"""The `graphdsl` command."""

from graphdsl.cli import debugging
from graphdsl.cli.commands import app

app.command()(debugging.dump)
app.command()(debugging.listen)


def main() -> None:
    app(prog_name="graphdsl")
