"""`--help`: examples first, and then the options by purpose."""

from collections.abc import Sequence
from typing import Any

import click

#: A purpose, and the arguments that serve it.
Example = tuple[str, str]

EXAMPLES: tuple[Example, ...] = (
    ("A quarter of the size, with no data", "model.tflite"),
    ("The smallest model that keeps its accuracy on your samples", "model.onnx --data samples/ --min-snr 30"),
    ("Full-integer, for a microcontroller", "model.tflite --target micro --data samples.npz"),
    ("A Hugging Face export, within a point of word error rate", "whisper-tiny/ --data clips/ --max-drop 1"),
    ("A language model, calibrated and judged on text", "model.litertlm --data text.txt --max-kl 0.1"),
)

#: Every command lists its options under these headings, in this order.
GROUPS = {
    "Output": "--output --json --html --model-explorer --save-recipe --c-array --raw --all",
    "Samples": "--data --eval-data --synthetic --no-check --signature --stateful --state",
    "Budgets": "--min-snr --max-drop --min-metric --max-kl --max-size --max-latency --max-arena --time-limit --strict",
    "What is measured": "--metric --score-threshold --output-name --no-layers",
    "Device": "--target --runtime-version --input-type --output-type --allow-float",
    "Encoding": "--scheme --bits --granularity --block-size --rounding --rotation",
    "Which layers": "--skip --min-elements --recipe",
    "Reading images, sound, text and tables": "--image-range --image-mean --image-std --image-fit --image-channels "
    "--labels --sample-rate --tokenizer --text-column --label-column --input-shape --preprocess",
    "Running": "--engine --threads --help",
}
_FLAG_COLUMNS = 28  # a longer flag gets a line to itself


def write_examples(formatter: click.HelpFormatter, examples: Sequence[Example]) -> None:
    """Never wrapped, so that they can be copied."""
    with formatter.section("Examples"):
        for purpose, arguments in examples:
            formatter.write(f"  # {purpose}\n  quantize-model {arguments}\n")


class GroupedCommand(click.Command):
    def __init__(self, *arguments: Any, examples: Sequence[Example], **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self.examples = examples

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        write_examples(formatter, self.examples)
        options = (each for each in self.get_params(ctx) if isinstance(each, click.Option))
        rows = {max(each.opts, key=len): row for each in options if (row := each.get_help_record(ctx))}
        groups = {title: [rows.pop(x) for x in flags.split() if x in rows] for title, flags in GROUPS.items()}
        for title, group in (*groups.items(), ("Other", list(rows.values()))):
            if group:
                with formatter.section(title):
                    formatter.write_dl([(flag.ljust(_FLAG_COLUMNS), text) for flag, text in group], _FLAG_COLUMNS)
