"""Graph transformations. Each pass makes a new graph that keeps names and source locations."""
