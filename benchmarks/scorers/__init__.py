"""Each scorer runs a float model and a quantized one on a stock runtime, and prints its figures as one line of JSON.

None imports the product. They are run as `python -m benchmarks.scorers.NAME FLOAT QUANTIZED DATA`.
"""
