"""The benchmark: one runner over tables of models, tools and scorers. See docs/benchmarks.md."""
