"""Session, and what it needs to run a graph: plans, programs and the two backends."""
