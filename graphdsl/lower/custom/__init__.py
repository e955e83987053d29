"""The rules that users write for their own ops, with `graphdsl.extend.lowers`."""
