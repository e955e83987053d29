"""From graph to graph. Each pass makes a new graph that keeps names and source lines."""
