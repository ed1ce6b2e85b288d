"""`make gpu-check` on a CPU: its checks can fail, its jobs are kept apart, and its tables are right."""

import argparse
import functools
import subprocess
import sys
import threading
import time
from collections import Counter

import pytest
import torch

from bd3lm import BD3LMSampler
from bd3lm.models import attention_mask
from benchmarks import common
from benchmarks.gpu_check import __main__ as runner
from benchmarks.gpu_check import commands, results, table, training_speed, values, warm_up
from benchmarks.gpu_check.jobs import Job
from tests import graph_stand_in
from tests.helpers import ROOT, make_model

CPU = torch.device("cpu")


@pytest.fixture
def job(tmp_path):
    return Job("stage", "a job", CPU, tmp_path)


def verdicts(job):
    return [line["ok"] for line in results.read_lines(job.path)]


def test_the_checks_pass_on_right_values_and_fail_on_a_wrong_mask(monkeypatch, job):
    monkeypatch.setitem(common.SIZES, "tiny", (32, 1, 2, 4))
    monkeypatch.setattr(common.lightning_setup, "keep_freed_memory", lambda: None)
    # Adam moves a weight by about its rate in each of the three steps.
    assert 3e-4 * 0.01 < values.trained(CPU).abs().max() < 3e-4 * 3.1
    for check in (values.gradients, values.scores, values.decoded):
        run = functools.partial(check, "bd3lm", "sdpa", CPU, torch.float32)
        exact = run().clone
        job.compare("right", 2e-3, run, exact)
        with monkeypatch.context() as broken:
            broken.setattr(
                attention_mask, "visible", lambda q, k: (q.block == k.block) & (q.stream == k.stream)
            )
            job.compare("wrong", 2e-3, run, exact)
    assert verdicts(job) == [True, False] * 3


def test_an_error_nan_or_a_count_past_its_limit_fails_and_the_job_goes_on(job):
    one = torch.ones(1).clone
    job.compare("raises", 1, lambda: 1 / 0, one)
    job.compare("NaN", 1, lambda: one() * torch.nan, one)
    job.at_most("past", {"launches": 5, "waits": 1}, launches=5)
    job.at_most("within", {"launches": 5, "waits": 0}, launches=5)
    assert verdicts(job) == [False, False, False, True]


def test_a_crash_or_a_hang_keeps_the_results_so_far_and_stops_no_other_job(monkeypatch, tmp_path, capsys):
    endings = {"crashes": "os._exit(3)", "hangs": "time.sleep(60)", "works": "pass"}
    popen = subprocess.Popen

    def start(command, **options):
        name = command[command.index("--job") + 1]
        Job("values", name, CPU, tmp_path).record("first")
        return popen([sys.executable, "-c", f"import os, time; {endings[name]}"], cwd=tmp_path, **options)

    monkeypatch.setattr(runner.subprocess, "Popen", start)
    monkeypatch.setattr(runner, "STAGES", {"values": lambda device: dict.fromkeys(endings)})
    arguments = "--device", "cpu", "--results", str(tmp_path), "--minutes", "0.03", "--workers", "2"
    monkeypatch.setattr(sys, "argv", ["gpu_check", *arguments])
    with pytest.raises(SystemExit, match="1"):
        runner.main()
    assert "1 of 3 jobs passed" in capsys.readouterr().out
    found = [(line["job"], line.get("fault")) for line in results.read_folder(tmp_path)]
    assert found[::2] == [(name, None) for name in endings]
    assert [fault[-10:] for _, fault in found[1::2]] == [" status 3.", " it ended.", ""]


def test_a_job_runs_in_a_process_of_its_own(monkeypatch, tmp_path):
    monkeypatch.chdir(ROOT)
    arguments = argparse.Namespace(device=CPU, results=tmp_path)
    assert runner.run_process("values", "sampling filters", arguments, time.time() + 120)
    assert [line.get("error") for line in results.read_folder(tmp_path)] == [*[pytest.approx(0)] * 3, None]


@pytest.mark.parametrize(("patience", "hand_over"), [(60, 0), (0, 60), (0, 0)])
def test_a_job_is_timed_when_no_other_works_or_else_fails(monkeypatch, tmp_path, patience, hand_over):
    monkeypatch.setattr("benchmarks.gpu_check.jobs.PATIENCE", patience)
    monkeypatch.setattr("benchmarks.gpu_check.jobs.HAND_OVER", hand_over)
    waits = patience or hand_over
    events, working, timed_out = [], threading.Event(), threading.Event()

    def slow(job):
        working.set()
        timed_out.wait(0.2 if waits else 60)
        events.append("compiled")

    def timed(job):
        with job.alone():
            events.append("timed")
        timed_out.set()

    other = threading.Thread(target=Job("speed", "slow", CPU, tmp_path).run, args=[slow])
    other.start()
    working.wait()
    Job("speed", "timed", CPU, tmp_path).run(timed)
    other.join()
    assert events == (["compiled", "timed"] if waits else ["timed", "compiled"])
    assert [line["ok"] for line in results.read_folder(tmp_path)] == ([] if waits else [False])


def test_captures_and_compilations_are_counted(monkeypatch):
    captured, first, second = graph_stand_in.install(monkeypatch), Counter(), Counter()
    model, sampler, double = make_model(), BD3LMSampler(), torch.compile(lambda x: 2 * x, backend="eager")
    for counts in (first, second):
        with warm_up.counting(counts):
            sampler.generate(model, seed=0)
            double(torch.ones(2))
    assert (first["captures"], first["compilations"]) == (len(captured), 1) and captured
    assert (second["captures"], second["compilations"]) == (0, 0)


def test_training_is_timed_and_counted_for_the_steps_after_the_warm_up(monkeypatch, job):
    for name, value in (("LENGTH", 16), ("WARM_UP", 1), ("STEPS", 3)):
        monkeypatch.setattr(training_speed, name, value)
    sizes = "model.length=16 model.hidden_size=16 model.n_heads=2 model.n_blocks=1 loader.batch_size=2"
    monkeypatch.setitem(training_speed.RUNS, "run", f"{sizes} loader.global_batch_size=2 noise=full")
    job.run(lambda job: training_speed.time_ours(job, "run"))
    (speeds,) = (line["training"] for line in results.read_lines(job.path))
    # At this width nearly all the arithmetic is the head's: three products for each scored token.
    per_token = 6 * 16 * common.VOCABULARY
    assert speeds["flops"] / speeds["tokens_per_second"] == pytest.approx(per_token, rel=0.01)


def test_the_tables_hold_shares_and_ratios_and_replace_only_their_part_of_a_page(monkeypatch, job, tmp_path):
    monkeypatch.setattr("benchmarks.gpu_check.jobs.machine", lambda device: "NVIDIA H200, torch 2.11")
    job.record("Ours", training={"tokens_per_second": 2e5, "flops": 445e12, "megabytes": 1500})
    for title, speed in ((results.PEER, 500), (results.OUR_AR, 4000), ("Blocks", 3000)):
        job.record(
            title,
            decoding={
                "backend": "" if title == results.PEER else "auto",
                "rows": 1,
                "tokens_per_second": speed,
            },
        )
    job.record(
        "A pass", profile={"kernels": 3, "launches": 1}, by_kernel=[["_attend", 1, 7], ["nvjet_x", 2, 9]]
    )
    job.record("the job", ok=False, started=10, ended=52)
    page = tmp_path / "page.md"
    page.write_text(f"Before\n{table.START}\nold\n{table.END}\nAfter")
    monkeypatch.setattr(sys, "argv", ["table", "--results", str(tmp_path), "--write", str(page)])
    table.main()
    lines = page.read_text().splitlines()
    assert (lines[0], lines[-1]) == ("Before", "After") and "old" not in lines
    assert {
        "| Ours | 200,000 | 445 | 45% | 1.5 |",
        "| Blocks | auto | 1 | 3,000 | 0.75 | 6.00 |",
        "| A pass | 7 | 9 | 0 | 0 | 0 | 3 | 1.0 |",
        "| `stage` | 1 | 5 of 6 | 42 |",
    } < set(lines)
    job.path.write_text("".join(job.path.read_text().splitlines(True)[1:]))
    with pytest.raises(SystemExit, match=r"has figures for.*Ours"):
        table.main()
    assert page.read_text().splitlines() == lines
    sys.argv.append("--replace")
    table.main()
    assert "Ours" not in page.read_text()


def test_a_gpus_jobs_are_listed_without_one(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["gpu_check", "--list"])
    runner.main()
    assert "decoding at batch 64: Our AR, triton" in capsys.readouterr().out


def test_a_job_that_never_starts_keeps_its_earlier_results(job, tmp_path):
    job.record("earlier")
    assert not runner.run_process(job.stage, job.name, argparse.Namespace(device=CPU, results=tmp_path), 0)
    assert verdicts(job) == [True]


@pytest.mark.parametrize("group", ["algo", "sampling", "process"])
def test_each_algo_rule_and_process_is_checked(group):
    lines = [commands.DFLASH]
    for training, rules in commands.MODELS.values():
        lines += [training, *rules.values()]
    lines += commands.DRAFTING.values()
    named = {word.split("=")[1] for word in " ".join(lines).split() if word.startswith(f"{group}=")}
    assert named == {path.stem for path in (ROOT / "bd3lm/configs" / group).glob("*.yaml")}
