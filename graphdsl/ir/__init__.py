"""The graph: its types, nodes and scopes, how ops are declared, and how they are checked."""
