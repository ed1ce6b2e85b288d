"""`mode=report`: compares the runs under `report.runs`."""

import logging
from pathlib import Path

from bd3lm.errors import UserError
from bd3lm.evaluation.report import write_report
from bd3lm.evaluation.runs import find_runs
from bd3lm.modes.job import Job

log = logging.getLogger(__name__)


def run(job: Job) -> None:
    roots = job["report.runs"] if isinstance(job["report.runs"], list) else [job["report.runs"]]
    runs = find_runs([Path(str(root)).expanduser() for root in roots], skip=job.folder)
    if not runs:
        raise UserError(f"report.runs={job['report.runs']} holds no run.")
    for warning in write_report(runs, job.folder, job["report.x"], job["report.metric"]):
        log.warning("%s", warning)
    failed = sum(run.status == "failed" for run in runs)
    log.info("Wrote report.html and report.csv: %d runs, %d of them failed.", len(runs), failed)
