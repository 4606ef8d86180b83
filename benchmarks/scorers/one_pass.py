"""Time a pass, which is the samples going once through the float model: `one_pass.py FLOAT SAMPLES.npz`."""

import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.scorers.figures import report
from benchmarks.scorers.runtimes import each_sample, load

if __name__ == "__main__":
    run, given, start = load(Path(sys.argv[1])), each_sample(dict(np.load(sys.argv[2]))), time.perf_counter()
    for sample in given:
        run(sample)
    report({"seconds": time.perf_counter() - start})
