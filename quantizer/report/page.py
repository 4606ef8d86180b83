"""The report as one HTML file. Every name is escaped, and the page can load nothing."""

from pathlib import PureWindowsPath

import jinja2

from quantizer.numerics.divergence import GOOD_KL, POOR_KL
from quantizer.report import charts, headline, words
from quantizer.report.findings import Findings
from quantizer.report.layer_names import LayerNames
from tflite_schema.graph import printable

_ROWS_AT_FIRST = 50
_COSTLIEST = 6


def render_page(report: Findings) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("quantizer.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        size=words.size_text,
        snr=words.snr_text,
        share=words.share_text,
        metric=words.metric_title,
        ratio=words.ratio_text,
        time=words.time_text,
        shortened=words.shortened,
        printable=printable,
        grade=_grade,
        file_name=_file_name,
    )
    return environment.get_template("page.html").render(
        report=report,
        layer_name=LayerNames(layer.name for layer in report.layers),
        verdict=headline.headline(report),
        classifier=headline.classifier(report),
        random_inputs=headline.RANDOM_INPUTS,
        change=lambda *args: headline.change(*args).replace("x ", "\N{MULTIPLICATION SIGN} "),
        poor_db=headline.POOR_DB,
        good_db=headline.GOOD_DB,
        good_kl=GOOD_KL,
        poor_kl=POOR_KL,
        costliest=[layer for layer in report.layers[:_COSTLIEST] if layer.error_share],
        encodings=sorted({layer.encoding for layer in report.layers if layer.encoding}),
        rows_at_first=_ROWS_AT_FIRST,
        depth=charts.depth_chart(report.layers),
        curve=charts.curve_chart(report.curve),
        times=charts.time_curve(report.curve),
        time_chart=charts.curve_chart(charts.time_curve(report.curve)),
        histograms=[(layer, charts.histogram_chart(layer.histogram)) for layer in report.layers if layer.histogram],
    )


def _grade(snr_db: float | None) -> str:
    return "" if snr_db is None or snr_db >= headline.GOOD_DB else "fair" if snr_db >= headline.POOR_DB else "poor"


def _file_name(path: str) -> str:
    """A page gets passed on, so it leaves out the sender's folders. This class splits at either kind of slash."""
    return printable(PureWindowsPath(path).name or path)
