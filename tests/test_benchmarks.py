"""The benchmarks build on internals. This keeps them running, and times nothing."""

import random

from benchmarks import planning
from tests.helpers import FIXTURES


def test_the_gsm8k_script_runs_on_a_stand_in(monkeypatch, capsys):
    import datasets

    from benchmarks import gsm8k

    problems = datasets.Dataset.from_list(
        [{"question": f"w{n} w21", "answer": "So.\n#### 7"} for n in (20, 22)]
    )
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: datasets.DatasetDict(test=problems))
    monkeypatch.setattr("sys.argv", ["gsm8k", str(FIXTURES / "open" / "dllm-qwen3"), "--tokens", "4"])
    answers, drawn = iter(["The answer is 7.", "8"]), []
    monkeypatch.setattr(
        gsm8k.BD3LMHarness, "_answer", lambda self, ids, stops: drawn.append(ids) or next(answers)
    )
    gsm8k.main()
    shown = capsys.readouterr().out
    assert "2 problems" in shown and "strict-match: 50.0" in shown and [len(ids) for ids in drawn] == [4, 4]


def test_a_planning_problem_is_answered_by_its_edges():
    rng = random.Random(0)
    for record in (planning.problem(rng) for _ in range(20)):
        edges, ends = record["prompt"].removesuffix("=").split("/")
        path = record["answer"]
        assert len(set(edges) - {"|"}) == 7 and path[0] + path[-1] == ends
        assert {path[:2], path[1:3], path[2:]} < set(edges.split("|"))


def test_an_untrained_model_solves_no_planning_problem(tmp_path):
    short = ["algo=mdlm", "trainer.max_steps=2", "model.hidden_size=16", "data.valid_fraction=0.1"]
    result = planning.measure(tmp_path, short, examples=100, tests=3)
    assert result["solved"] == 0 and result["val_nelbo"][-1] > 2
