"""`mode=report`: compares the runs under `report.runs`."""

import logging
from pathlib import Path

from bd3lm.errors import UserError
from bd3lm.evaluation.report import write_report
from bd3lm.evaluation.report_plots import ReportSettings
from bd3lm.evaluation.results import find_runs
from bd3lm.jobs.job import Job
from bd3lm.terminal import say

log = logging.getLogger(__name__)


def main(job: Job) -> None:
    report = job.read(ReportSettings)
    job.warn_of_unused({})
    roots = report.runs if isinstance(report.runs, list) else [report.runs]
    runs = find_runs([Path(root).expanduser() for root in roots], skip=job.folder)
    if not runs:
        raise UserError(f"report.runs={report.runs} holds no run that trains, evaluates or samples.")
    table, warnings = write_report(runs, job.folder, report)
    for warning in warnings:
        log.warning("%s", warning)
    say(table)
    failed = sum(run.status == "failed" for run in runs)
    log.info(
        "Wrote report.html, report.csv, summary.csv, summary.tex and plots: %d runs, %d of them failed.",
        len(runs),
        failed,
    )
