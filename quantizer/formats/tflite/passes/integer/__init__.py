"""The lowering to full integers, which chooses widths, then ranges, then scales, and only then changes the graph."""
