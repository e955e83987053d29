"""`python -m graphdsl`, which is the `graphdsl` command."""

from graphdsl.cli import main

main()
