"""Checks the GPU paths against the CPU, and times them. Exits with 1 if anything fails.

The stages run in turn. The jobs of a stage run side by side, each in a process of its own.
"""

import argparse
import contextlib
import os
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from bd3lm import UserError
from bd3lm.models.devices import resolve_device
from benchmarks.gpu_check import results
from benchmarks.gpu_check.jobs import Job
from benchmarks.gpu_check.stages import STAGES

# A job has one core. Inductor would otherwise start a process for each core in every job.
ONE_CORE = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
GIGABYTES_PER_JOB = 4


def run_process(stage: str, name: str, arguments: argparse.Namespace, deadline: float) -> bool:
    """Run one job, and add its results and its log to the folder. Return whether all of it passed."""
    job, start = Job(stage, name, arguments.device, arguments.results), time.time()
    if start >= deadline:
        print(f"FAILED  {name}: The stage's time was up before it started.", flush=True)
        return False
    job.clear()
    command = [sys.executable, "-u", "-m", __package__, stage, "--job", name]
    command += ["--device", str(arguments.device), "--results", str(arguments.results)]
    with job.log.open("w") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | ONE_CORE)
    try:
        status = process.wait(deadline - start)
        fault = f"It ended with status {status}." if status else ""
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGABRT)  # `faulthandler` then logs where it was.
        fault = "The stage's time was up before it ended."
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(2)
        process.kill()
    job.record("the job", ok=not fault, fault=fault, started=start, ended=time.time())
    lines = results.read_lines(job.path)
    failed = [line for line in lines if not line["ok"]]
    verdict = "FAILED" if failed else "ok"
    report = [f"{verdict:7} {name}: {len(lines) - 1} results in {time.time() - start:.0f} s"]
    report += [f"          {line['title']}: {line['fault']}" for line in failed]
    print("\n".join(report + [f"          See {job.log}"] * bool(failed)), flush=True)
    return not failed


def default_workers(device: torch.device) -> int:
    cores = len(os.sched_getaffinity(0))
    if device.type != "cuda":
        return cores
    return max(
        1, min(cores, torch.cuda.get_device_properties(device).total_memory // GIGABYTES_PER_JOB // 10**9)
    )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog=f"python -m {__package__}", description=__doc__)
    parser.add_argument(
        "stages", nargs="*", help=f"any of {', '.join(STAGES)}; by default all, in this order"
    )
    parser.add_argument("--only", default="", help="a regular expression for the names of the jobs to run")
    parser.add_argument("--list", action="store_true", help="print the jobs, and run none")
    parser.add_argument(
        "--results", type=Path, default=results.FOLDER, help="the folder for results and logs"
    )
    parser.add_argument("--minutes", type=float, default=7.5, help="after which a stage is stopped")
    parser.add_argument("--workers", type=int, help="jobs at a time; by default one for each core")
    parser.add_argument("--device", default="cuda", help="`cpu` tries out the checks themselves")
    parser.add_argument("--job", help="run this one job of one stage in this process")
    arguments = parser.parse_args()
    if unknown := [stage for stage in arguments.stages if stage not in STAGES]:
        parser.error(f"there is no stage {unknown[0]}. The stages are {', '.join(STAGES)}.")
    if arguments.workers is not None and arguments.workers < 1:
        parser.error("--workers must be at least 1.")
    try:
        only_planned = arguments.list and arguments.device == "cuda" and not torch.cuda.is_available()
        arguments.device = torch.device("cuda") if only_planned else resolve_device(arguments.device)
        re.compile(arguments.only)
    except UserError:
        parser.error(f"torch cannot use --device {arguments.device}. Without a GPU, try --device cpu.")
    except re.error as error:
        parser.error(f"--only is no regular expression: {error}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    device, passed = arguments.device, []
    torch.set_num_threads(1)  # As in the jobs, so that all results name the same machine.
    stages = {stage: STAGES[stage](device) for stage in arguments.stages or STAGES}
    if arguments.job:
        stage = next((stage for stage, jobs in stages.items() if arguments.job in jobs), None)
        if stage is None:
            sys.exit(f"There is no job {arguments.job}. --list shows their names.")
        Job(stage, arguments.job, device, arguments.results).run(stages[stage][arguments.job])
        return
    chosen = {
        stage: [name for name in jobs if re.search(arguments.only, name)] for stage, jobs in stages.items()
    }
    if not any(chosen.values()):
        sys.exit("No job is chosen. --list shows their names. The stages speed and profile need a GPU.")
    for stage, names in chosen.items():
        if arguments.list:
            print(f"{stage}: {'; '.join(names)}")
        elif names:
            print(f"Stage {stage}: {len(names)} jobs", flush=True)
            deadline = time.time() + 60 * arguments.minutes
            with ThreadPoolExecutor(arguments.workers or default_workers(device)) as pool:
                passed += [pool.submit(run_process, stage, name, arguments, deadline) for name in names]
    if not arguments.list:
        count = sum(future.result() for future in passed)
        print(f"{count} of {len(passed)} jobs passed. The results are in {arguments.results}.")
        sys.exit(0 if count == len(passed) else 1)


if __name__ == "__main__":
    main()
