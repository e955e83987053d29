"""Infeed and outfeed: queues between the host and a running program."""

from graphdsl.queues import lowering  # noqa: F401  (it registers the ops' rules)
