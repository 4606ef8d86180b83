"""The docs' figures are the stored ones, and the runner reports them fairly. No benchmark is run here."""

import pytest

from benchmarks import cells
from benchmarks.__main__ import chosen, publish
from benchmarks.cells import Cell
from benchmarks.jobs import Job
from benchmarks.models import MODELS
from benchmarks.pages import peer_wins, written
from benchmarks.results import STORED, Results
from benchmarks.tables import TABLES
from benchmarks.tools import LITERT, OURS
from benchmarks.workshop import ROOT, Failed, Workshop


def figures(size, snr_db):
    return {"bytes": size, "float_bytes": 1000, "snr_db": snr_db}


def test_every_job_has_a_stored_result_and_the_pages_show_just_those():
    results = Results.load(STORED)
    assert results.jobs.keys() == {job.key for job in chosen([])}
    for path, text in written(results).items():
        assert path.read_text(encoding="utf-8") == text, "run `python -m benchmarks publish`"


def test_every_table_is_on_a_page_and_every_model_in_a_table():
    pages = "".join(text for text in written(Results.load(STORED)).values())
    assert [name for name in TABLES if f"<!-- {name} -->" not in pages] == []
    assert {job.model for job in chosen([])} <= MODELS.keys()


def test_a_peer_gets_its_most_accurate_setting_among_those_that_shrink_the_model():
    jobs = [Job("a", name, LITERT) for name in ("plain", "better", "left in float", "broken")]
    found = [figures(250, 20), figures(260, 25), figures(900, 60), {"fails": True}]
    results = {job.key: each for job, each in zip(jobs, found, strict=True)}
    assert Cell(jobs, cells.brief).text(results) == "0.260, 25.0 dB"
    assert Cell(jobs[3:], cells.brief).text(results) == "fails"
    assert Cell(jobs, cells.brief).text({}) == "not run"


@pytest.mark.parametrize(
    ("peer", "wins"), [(figures(250, 31), True), (figures(200, 9), True), (figures(300, 29), False)]
)
def test_a_peer_that_is_smaller_or_more_accurate_is_named(peer, wins):
    jobs = chosen(["hybrid", "vww"])
    results = {job.key: figures(250, 30) if job.tool == OURS else peer for job in jobs}
    assert [row[:2] for row in peer_wins(results)] == [["vww.tflite", LITERT]] * wins


def test_results_of_two_processors_are_never_published_together(tmp_path):
    stored, before = Results.load(STORED), STORED.read_bytes()
    Results("another", stored.versions, dict(list(stored.jobs.items())[:5])).save(tmp_path / STORED.name)
    with pytest.raises(SystemExit, match=f"{len(stored.jobs) - 5} jobs have no result"):
        publish(tmp_path)
    assert STORED.read_bytes() == before


def test_a_process_gives_its_figures_or_the_end_of_its_errors(tmp_path):
    shop = Workshop(tmp_path)
    assert shop.run(["sh", "-c", """echo hello; echo '{"kl": 0.5}'; echo bye"""]).figures == {"kl": 0.5}
    with pytest.raises(Failed, match="no such model"):
        shop.run(["sh", "-c", "echo no such model >&2; exit 2"])


def test_no_scorer_or_peer_imports_the_product_and_nothing_imports_the_tests():
    for path in (ROOT / "benchmarks").rglob("*.py"):
        text = path.read_text(encoding="utf-8")
        assert "from support" not in text, path
        assert path.name == "rates.py" or not any(f"{x} quantizer" in text for x in ("\nimport", "\nfrom")), path
