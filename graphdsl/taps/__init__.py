"""The debug ops, and how a run gets them beside the ops that are watched."""
