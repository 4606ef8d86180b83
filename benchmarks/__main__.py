"""Run the benchmark's jobs, or publish their results.

python -m benchmarks run WORK_DIR [WORD...]   run the jobs that WORK_DIR has no result for, and print their tables
python -m benchmarks publish [WORK_DIR]       store its results, and write the docs' tables and chart

Words choose jobs: each is a table's name, or a part of a job's model, tool or options. `-WORD` leaves those out.
"""

import os
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import corpus
from benchmarks.jobs import Job, Race
from benchmarks.pages import written
from benchmarks.results import STORED, Results, current_commit
from benchmarks.tables import TABLES
from benchmarks.workshop import Failed, Workshop


def chosen(words: Sequence[str]) -> list[Job | Race]:
    def matches(job: Job | Race, word: str) -> bool:
        return job in TABLES[word].jobs if word in TABLES else word in job.key

    jobs = dict.fromkeys(job for table in TABLES.values() for job in table.jobs)
    wanted, unwanted = [x for x in words if not x.startswith("-")], [x[1:] for x in words if x.startswith("-")]
    return [job for job in jobs if all(matches(job, x) for x in wanted) and not any(matches(job, x) for x in unwanted)]


def run(folder: Path, words: Sequence[str]) -> int:
    """Each scored job keeps to one core, so that CPU times compare. A race has the machine to itself."""
    shop, path, commit, jobs = Workshop(folder), folder / STORED.name, current_commit(), chosen(words)
    results, saving, failures = Results.load(path) if path.exists() else Results.here(), threading.Lock(), []
    if not jobs:
        sys.exit(f"no job matches {' '.join(words)}; the tables are {', '.join(TABLES)}")
    if not results.is_comparable(Results.here()):
        sys.exit(f"{path} is from another processor or other versions; delete it, or use another folder")

    def run_job(job: Job | Race) -> None:
        try:
            figures = job.run(shop)
        except corpus.Absent as absent:
            print(f"{job.key}: skipped: {absent}", flush=True)
        except Failed as failure:
            failures.append(job)
            print(f"{job.key}: failed: {failure}", flush=True)
        else:
            with saving:
                results.add(job.key, figures, commit)
                results.save(path)
                print(f"{job.key}: {results.jobs[job.key]}", flush=True)

    waiting, cores = [job for job in jobs if job.key not in results.jobs], sorted(os.sched_getaffinity(0))
    with ThreadPoolExecutor(len(cores), initializer=lambda: os.sched_setaffinity(0, [cores.pop()])) as pool:
        list(pool.map(run_job, (job for job in waiting if isinstance(job, Job))))
    for race in (job for job in waiting if isinstance(job, Race)):
        run_job(race)
    for table in TABLES.values():
        if rows := [row for row in table.rows if set(table._replace(rows=[row]).jobs) & set(jobs)]:
            print(f"\n{table._replace(rows=rows).markdown(results.jobs)}")
    return int(bool(failures))


def publish(folder: Path | None) -> int:
    """Earlier results are kept only if they are from the same processor and versions."""
    results = Results.load(folder / STORED.name if folder else STORED)
    if STORED.exists() and (earlier := Results.load(STORED)).is_comparable(results):
        results.jobs = earlier.jobs | results.jobs
    keys = [job.key for job in chosen(())]
    if lacking := [key for key in keys if key not in results.jobs or "is_stand_in" in results.jobs[key]]:
        sys.exit(f"{len(lacking)} jobs have no result on real data from this processor, such as: {lacking[0]}")
    results.jobs = {key: results.jobs[key] for key in keys}
    results.save(STORED)
    for path, text in written(results).items():
        path.write_text(text, encoding="utf-8")
    return 0


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["run", work, *given]:
            sys.exit(run(Path(work), given))
        case ["publish", *work] if len(work) < 2:
            sys.exit(publish(Path(work[0]) if work else None))
        case _:
            sys.exit(__doc__)
