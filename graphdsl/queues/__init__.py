"""Infeed and outfeed: queues between the host and a running program."""
