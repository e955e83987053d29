"""The `graphdsl` command."""

from graphdsl.cli import debug_commands, probe_commands, view_commands
from graphdsl.cli.commands import app

app.command()(view_commands.show)
app.command()(view_commands.draw)
app.command()(view_commands.diff)
app.command()(probe_commands.profile)
app.command()(probe_commands.compare)
app.command()(debug_commands.dump)
app.command()(debug_commands.listen)


def main() -> None:
    app(prog_name="graphdsl")
