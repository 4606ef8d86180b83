"""The passes that every format shares. Each reads a `GraphView` and decides on `Edits`, which the format makes."""
