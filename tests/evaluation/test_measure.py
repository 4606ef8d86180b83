import numpy as np
import pytest

from quantizer.core.model import Port
from quantizer.core.runner import Executor
from quantizer.evaluation.measure import measure, record_baseline
from quantizer.evaluation.outputs import Output
from quantizer.numerics.snr import energies, snr_db
from quantizer.report.outputs import output_reports
from support.samples import samples_for

INDEX = Port("i", "i", (), (), np.dtype(np.int64))


class Playback:
    """Gives row `i` of each array, plus how many runs it has had since a reset, times `drift`."""

    def __init__(self, outputs, drift=0):
        self.outputs, self.drift, self.age = outputs, drift, 0

    def run(self, feeds, taps=(), on_tap=None):
        self.age += 1
        return {name: np.array(rows[feeds["i"]]) + self.drift * (self.age - 1) for name, rows in self.outputs.items()}

    def reset(self):
        self.age = 0


def playing(outputs, drift=0):
    return Executor(lambda _: Playback(outputs, drift))


def measured(expected, actual, labels=None, drift=0, stateful=False):
    if not isinstance(expected, dict):
        expected, actual = {"y": expected}, {"y": actual}
    data = {"i": np.arange(len(expected["y"]))} | ({} if labels is None else {"labels": labels})
    samples = samples_for(data, [INDEX], stateful=stateful)
    return measure(
        record_baseline(playing(expected), samples, [Output(None, name) for name in expected]), playing(actual, drift)
    )


def test_figures_are_over_all_samples():
    (output,) = measured([[3.0, 4.0], [0.0, 5.0], [5.0, 0.0]], [[3.0, 4.5], [0.0, 5.0], [5.0, -1.0]]).outputs
    assert output.whole.terms.T.tolist() == [[25, 25, 25], [0.25, 0, 1]]
    assert output.snr_db == pytest.approx(10 * np.log10(60))
    assert output.cosine == pytest.approx(77 / np.sqrt(75 * 80.25))
    assert output.max_error == 1
    assert output.worst_samples() == [(2, pytest.approx(13.9794)), (0, pytest.approx(20))]


def test_a_models_snr_is_its_worst_outputs():
    assert measured({"y": [[1.0]], "z": [[100.0]]}, {"y": [[1.1]], "z": [[101.0]]}).snr_db == pytest.approx(20)


@pytest.mark.parametrize("bad", [[np.nan, 1.0], [np.inf, 1.0], [2.0, 1.0, 0.0]])
def test_a_broken_output_is_the_worst_result(bad):
    (output,) = measured([[2.0, 1.0]] * 2, [[2.0, 1.0], bad], labels=[0, 0]).outputs
    assert (output.snr_db, output.broken, output.max_error) == (-200, 1, np.inf)
    assert output.picks.agrees.tolist() == output.picks.correct[1].tolist() == [True, False]


@pytest.mark.parametrize(
    ("expected", "actual", "snr"),
    [
        ([0.0, 0.0], [0.0, 0.0], 200),
        ([0.0, 0.0], [0.0, 1e-9], -200),
        ([np.nan, 1.0], [np.nan, 1.0], -200),
        ([-np.inf, 1.0], [-np.inf, 1.1], 20),
        ([-np.inf, 1.0], [0.0, 1.0], -200),
        (np.float32([3e38, 3e38]), np.float32([0, 0]), 0),
        (np.uint8([100, 0]), np.uint8([110, 0]), 20),
        ([3 + 4j], [3 + 4.5j], 20),
    ],
)
def test_edges(expected, actual, snr):
    assert measured([expected], [actual]).snr_db == pytest.approx(snr)
    assert snr_db(*energies(np.array(expected), np.array(actual))) == pytest.approx(snr)


def test_labels_go_to_the_output_that_they_describe():
    scores, features = np.eye(3)[[0, 1, 2, 2]], np.eye(3)[[1, 1, 0, 0]]
    picture = np.ones((4, 2, 2))
    expected = {"features": features, "y": scores, "picture": picture}
    features, y, picture = output_reports(
        measured(expected, expected | {"y": np.eye(3)[[0, 1, 0, 1]]}, labels=[0, 1, 2, 1])
    )
    assert (y.float_top1_accuracy, y.top1_accuracy, y.top1_agreement) == (0.75, 0.75, 0.5)
    assert (features.top1_agreement, features.top1_accuracy, picture.top1_agreement) == (1, None, None)


def test_one_probability_is_a_classifier_only_with_labels():
    assert output_reports(measured([[0.9], [0.45]], [[0.8], [0.55]], labels=[1, 0]))[0].top1_accuracy == 0.5
    assert output_reports(measured([[0.9], [0.45]], [[0.8], [0.55]]))[0].top1_agreement is None


@pytest.mark.parametrize(("stateful", "noise"), [(False, [0, 0, 0]), (True, [0, 1, 4])])
def test_state_is_reset_unless_stateful(stateful, noise):
    assert measured([[1.0]] * 3, [[1.0]] * 3, drift=1, stateful=stateful).outputs[0].whole.terms[:, 1].tolist() == noise
