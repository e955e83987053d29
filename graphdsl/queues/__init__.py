"""Infeed and outfeed: queues between the host and a running program."""

from graphdsl.lower import feeds  # noqa: F401  (it registers the ops' rules)
