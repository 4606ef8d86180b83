"""Other tools, each run as `python -m benchmarks.peers.NAME FLOAT OUT SETTINGS... [--data SAMPLES]`.

One may print a line of JSON, whose figures replace those that the runner finds.
"""
