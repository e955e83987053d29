"""What the importers of other formats share: nodes, their order, converters and refusals."""
