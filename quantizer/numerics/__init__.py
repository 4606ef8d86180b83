"""Arrays in, arrays out: scales, rounding and packing. Knows no model format."""
