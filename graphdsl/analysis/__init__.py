"""Ways to look at a graph: differences, totals, networkx and pictures."""
