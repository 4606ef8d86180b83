"""Full-integer models: choose widths, then ranges, then grids, and only then change the graph."""
