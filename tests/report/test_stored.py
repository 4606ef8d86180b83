import json
from pathlib import Path

import pytest

from quantizer import DataError, Report

# Written by the first release. Never regenerate it: reports that people have stored look like this.
STORED = Path(__file__).with_name("report_v1.json").read_text()


def contains(new, old):
    if isinstance(old, dict):
        return all(key in new and contains(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(contains, new, old))
    return new == old


def test_a_version_1_report_opens_and_keeps_every_key():
    report = Report.from_json(STORED)
    assert (report.passed, report.layers[0].name, report.curve.chosen.measured) == (True, "hidden", True)
    assert contains(json.loads(report.to_json()), json.loads(STORED))
    assert "Pass" in str(report)
    assert "Size against accuracy" in report.to_html()


def test_fields_added_later_are_passed_over():
    assert Report.from_json(json.dumps(json.loads(STORED) | {"energy": 3})) == Report.from_json(STORED)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"version": 2}', "upgrade"),
        ("<html>", "not a report"),
        ("[]", "not a report"),
        ('{"version": 1}', "not a report"),
        (json.dumps(json.loads(STORED) | {"snr_db": "high"}), "expected float"),
    ],
    ids=range(5),
)
def test_anything_else_is_refused(text, message):
    with pytest.raises(DataError, match=message):
        Report.from_json(text)
