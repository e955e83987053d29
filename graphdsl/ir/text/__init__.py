"""Prints a graph in the text form. The reader is in `graphdsl.formats.text`."""
