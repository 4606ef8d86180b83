"""The reference interpreter's time as a ratio to LiteRT's, on the same cores.

python benchmarks/interpreter.py FOLDER_OR_MODEL... [--threads N] [--profile N]
"""

import argparse
import time
from collections import Counter
from pathlib import Path

from ai_edge_litert.interpreter import Interpreter
from threadpoolctl import threadpool_limits

from quantizer.core.errors import QuantizerError
from quantizer.data.generators.source import plain_source
from quantizer.formats.opening import entry_point, open_model
from quantizer.runtimes.engines import Runtime
from quantizer.workloads.calls import Calls

LARGEST_BYTES = 200 << 20
ROUNDS, ROUND_SECONDS = 3, 0.15


def quickest(function):
    times = []
    while len(times) < 2 or sum(times) < ROUND_SECONDS:
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return min(times)


def measure(path, threads):
    """Seconds for a run of ours and an invoke of LiteRT's, taken in turns, and a function that profiles ours."""
    document = open_model(path)
    entry = entry_point(document)
    runner = Runtime().load(document)[entry.signature]
    feeds = next(iter(plain_source(entry, Calls()).to_measure(1))).feeds
    litert = Interpreter(model_path=str(path), num_threads=threads)
    litert.allocate_tensors()
    for detail, port in zip(litert.get_input_details(), entry.inputs, strict=True):
        litert.set_tensor(detail["index"], feeds[port.name].astype(detail["dtype"]))
    rounds = [(quickest(lambda: runner.run(feeds)), quickest(litert.invoke)) for _ in range(ROUNDS)]
    ours, theirs = map(min, zip(*rounds, strict=True))
    return ours, theirs, lambda: profile(document, runner, feeds)


def profile(document, runner, feeds):
    """Seconds by kind of operator, from the moments at which their outputs are tapped."""
    kinds = {layer.outputs[0]: layer.operator for layer in document.layers if layer.outputs}
    best, clock = {}, [0.0]

    def lap(label, _):
        now = time.perf_counter()
        best[label], clock[0] = min(best.get(label, now), now - clock[0]), now

    for _ in range(10):
        clock[0] = time.perf_counter()
        runner.run(feeds, kinds, lap)
    seconds = Counter()
    for label, value in best.items():
        seconds[kinds[label]] += value
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("paths", nargs="+", type=Path)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument(
        "--profile", type=int, default=3, metavar="N", help="profile the N models with the worst ratios"
    )
    arguments = parser.parse_args()
    paths = [p for path in arguments.paths for p in (sorted(path.glob("*.tflite")) if path.is_dir() else [path])]
    results = []
    print("| model | reference, ms | LiteRT, ms | ratio |\n| --- | --- | --- | --- |")
    with threadpool_limits(arguments.threads):
        for path in (path for path in paths if path.stat().st_size <= LARGEST_BYTES):
            try:
                ours, theirs, profiler = measure(path, arguments.threads)
            except (QuantizerError, RuntimeError, ValueError) as error:
                print(f"| {path.stem} | not run: {str(error).splitlines()[0]} | | |")
                continue
            print(f"| {path.stem} | {ours * 1e3:.3g} | {theirs * 1e3:.3g} | {ours / theirs:.1f} |", flush=True)
            results.append((ours / theirs, path.stem, profiler))
        print()
        for _, name, profiler in sorted(results, key=lambda result: -result[0])[: arguments.profile]:
            seconds = profiler()
            print(
                f"{name}:", ", ".join(f"{kind} {part / seconds.total():.0%}" for kind, part in seconds.most_common(5))
            )


if __name__ == "__main__":
    main()
