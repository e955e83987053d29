"""The `graphdsl` command."""

from graphdsl.cli import debug_commands
from graphdsl.cli.commands import app

app.command()(debug_commands.dump)
app.command()(debug_commands.listen)


def main() -> None:
    app(prog_name="graphdsl")
