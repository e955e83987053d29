"""Graphs as text and as files."""
