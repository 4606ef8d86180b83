"""Full-integer models: choose widths, then ranges, then scales, and only then change the graph."""
