"""The `graphdsl` command."""

from graphdsl.cli.commands import app


def main() -> None:
    app(prog_name="graphdsl")
