"""Random weights in real shapes, against the limits of a GPU."""
