"""Time and memory of whole processes, beside litert-quantizer's in the same run.

uv run python benchmarks/speed.py WORK_DIR [default] [growth] [passes] [calibrated]
"""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import corpus
from harness import HERE, Cost, Workshop, print_table, run_tables, timed, timed_with_children

# A model, and how many runs to take the median of.
DEFAULT_JOBS = [("resnet8", 7), ("resnet18", 7), ("minilm", 7), ("wide", 3), ("huge", 3), ("deep10", 1)]


def ours(shop: Workshop, name: str, *options: object) -> Cost:
    return timed([shop.ours / "quantize-model", shop.model(name), "-o", shop.out, *options])


def cached(path: Path) -> Path:
    with path.open("rb") as file:
        while file.read(1 << 20):
            pass
    return path


def beside_peer(shop: Workshop, name: str, repeats: int, *options: Sequence[str]) -> list[Cost]:
    """The peer's cost, and ours with each set of options. In turns, since a shared machine's speed drifts."""
    model, folder = cached(shop.model(name)), shop.folder / "peer-out"
    folder.mkdir(exist_ok=True)
    peer = [shop.peer / "litert-quantizer", "--model_file", model, "--recipe", "dynamic_wi8_afp32"]
    own = ([shop.ours / "quantize-model", model, "-o", shop.out, *each] for each in options)
    commands = [[*peer, "--output_dir", folder], *own]

    def afresh(command: Sequence[object]) -> Cost:
        """Each writes a new file, since replacing a large one can take the file system longer than the job."""
        for old in (shop.out, *folder.iterdir()):
            old.unlink(missing_ok=True)
        return timed(command)

    turns = [list(map(afresh, commands)) for _ in range(repeats)]
    return list(map(Cost.typical, zip(*turns, strict=True)))


def default(shop: Workshop) -> None:
    def rows() -> Iterator[tuple[object, ...]]:
        for name, repeats in DEFAULT_JOBS:
            if why := corpus.skipped(name, with_data=False):
                yield name, why
                continue
            peer, cost = beside_peer(shop, name, repeats, ["--no-check"])
            title = f"{name} ({shop.model(name).stat().st_size / 1e6:,.1f} MB)"
            yield title, peer, cost, f"{peer.seconds / cost.seconds:.1f}"

    print_table(("model", "litert-quantizer", "quantize-model", "times faster"), rows())


def growth(shop: Workshop) -> None:
    def costs(name: str) -> tuple[Cost, ...]:
        tool, model = shop.ours / "quantize-model", cached(shop.model(name))
        diff = [tool, "diff", model, shop.out, "--data", samples]
        return ours(shop, name, "--no-check"), timed([tool, "inspect", model]), timed(diff)

    samples = shop.folder / "deep.npy"
    script = "import sys, numpy; numpy.save(sys.argv[1], numpy.random.default_rng(0).standard_normal((2, 64)))"
    timed([shop.ours / "python", "-c", script, samples])
    pairs = zip(("quantize", "inspect", "diff"), costs("deep"), costs("deep10"), strict=True)
    rows = [(command, small, large, f"{large.seconds / small.seconds:.1f}") for command, small, large in pairs]
    print_table(("command", "3,000 operators", "30,000 operators", "times as long"), rows)


def passes(shop: Workshop) -> None:
    """A pass is the time that the same samples take through the float model, on LiteRT with one thread. Linux only."""

    def rows() -> Iterator[tuple[object, ...]]:
        if why := corpus.skipped("resnet18"):
            yield "resnet18", why
            return
        model, data = cached(shop.model("resnet18")), shop.samples("resnet18")
        for options in ([], ["--bits", "4"], ["--min-snr", "22"]):
            before = float(shop.yardstick("time", model, data))
            cost = timed_with_children([shop.ours / "quantize-model", model, "-o", shop.out, "--data", data, *options])
            one = (before + float(shop.yardstick("time", model, data))) / 2
            snr = json.loads(shop.yardstick("score", "resnet18", model, shop.out))["snr_db"]
            yield (
                f"`{' '.join(['--data', *options])}`",
                cost,
                f"{one:.1f} s",
                f"{cost.seconds / one:.1f}",
                f"{snr:.1f} dB",
            )

    print_table((corpus.title("resnet18"), "time and memory", "a pass", "passes", "SNR"), rows())


def calibrated(shop: Workshop) -> None:
    def rows() -> Iterator[tuple[object, ...]]:
        data = shop.samples("minilm")
        script = [shop.peer / "python", HERE / "peer.py", shop.model("minilm"), shop.out]
        peer, cost = timed([*script, "dynamic_wi4_afp32:GPTQ", data]), ours(shop, "minilm", "--bits", 4, "--data", data)
        yield "minilm --bits 4 --data", cost, f"litert-quantizer's GPTQ: {peer}", f"{cost.seconds / peer.seconds:.2f}"

    print_table(("job", "quantize-model", "against", "ratio of times"), rows())


if __name__ == "__main__":
    run_tables(__doc__, default, growth, passes, calibrated)
