"""The page on which a graph is explored, with its source, its dump and its StableHLO."""
