"""The last step of a conversion pipeline: quantize within a budget, and publish only what passes a gate.

uv run python examples/pipeline.py OUT_DIR
"""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import quantizer

SAMPLE_MODELS = Path(__file__).parents[1] / "sample_models"
MIN_SNR_DB, MAX_TOP1_DROP = 25, 0.02


def main(out: Path) -> int:
    converted = (SAMPLE_MODELS / "fashion_cnn.tflite").read_bytes()  # in your pipeline: converter.convert()
    samples = np.load(SAMPLE_MODELS / "fashion_samples.npz")
    images, labels = samples["image"], samples["labels"]

    def representative_dataset() -> Iterator[list[Any]]:
        for image in images[:200]:
            yield [image]

    try:
        result = quantizer.quantize(converted, data=representative_dataset, min_snr=MIN_SNR_DB, max_size="120kB")
    except quantizer.BudgetError as error:
        print(f"{error}; the closest has {error.best.bytes_after:,} bytes", file=sys.stderr)
        return 1

    # The gate uses samples that the search never saw.
    report = quantizer.compare(converted, result.to_bytes(), data={"image": images[200:], "labels": labels[200:]})
    (output,) = report.outputs
    assert output.top1_accuracy is not None and output.float_top1_accuracy is not None
    out.mkdir(parents=True, exist_ok=True)
    (out / "report.html").write_text(report.to_html(), encoding="utf-8")
    print(f"{result.bytes_before:,} -> {result.bytes_after:,} bytes, {output.snr_db:.1f} dB")
    print(f"top-1 {output.top1_accuracy:.1%}, against {output.float_top1_accuracy:.1%} in float")
    if output.float_top1_accuracy - output.top1_accuracy > MAX_TOP1_DROP:
        print(f"not published; the costliest layer is {report.layers[0].name}", file=sys.stderr)
        return 1
    result.save(out / "model.tflite")
    result.save_recipe(out / "recipe.toml")
    return 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])) if len(sys.argv) == 2 else __doc__)
