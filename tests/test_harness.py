import json
from pathlib import Path

import pytest

from tests.helpers import PUBLISHED, save_transformer

QUESTIONS = [
    {"q": "the cat sat", "choices": ["on the mat", "up"], "gold": 0},
    {"q": "a dog " * 14, "choices": ["ran", "is red"], "gold": 1},
    {"q": "x", "choices": ["y", "zz"], "gold": 0},
]
TASKS = {
    "choice": {
        "output_type": "multiple_choice",
        "doc_to_text": "q",
        "doc_to_choice": "choices",
        "doc_to_target": "gold",
    },
    "rolling": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "q"},
    "until": {
        "output_type": "generate_until",
        "doc_to_text": "q",
        "doc_to_target": "q",
        "generation_kwargs": {"until": ["e", "\n"], "max_gen_toks": 9, "do_sample": False},
    },
}


@pytest.fixture
def responses(tmp_path):
    import lm_eval
    from lm_eval.tasks import TaskManager

    import bd3lm.harness  # noqa: F401

    Path("tasks").mkdir()
    Path("q.jsonl").write_text("\n".join(map(json.dumps, QUESTIONS)))
    source = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "q.jsonl"}, "cache_dir": "hf"},
        "test_split": "test",
    }
    for name, task in TASKS.items():
        Path(f"tasks/{name}.yaml").write_text(json.dumps({"task": name} | source | task))

    def evaluate(model, arguments):
        manager = TaskManager(include_path=str(tmp_path / "tasks"), include_defaults=False)
        results = lm_eval.simple_evaluate(
            model, arguments, list(TASKS), task_manager=manager, batch_size=2, device="cpu", bootstrap_iters=0
        )
        return {
            name: [r for sample in results["samples"][name] for r in sample["filtered_resps"]]
            for name in TASKS
        }

    return evaluate


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_at_block_1_the_scores_are_those_of_the_transformers_back_end(responses, family):
    save_transformer("original", family)
    ours, theirs = (
        responses("bd3lm", "pretrained=original,block_size=1"),
        responses("hf", "pretrained=original,dtype=float32"),
    )
    assert ours["until"] == theirs["until"] and any(ours["until"])
    assert ours["rolling"] == pytest.approx(theirs["rolling"], abs=1e-3)
    assert ours["choice"] == [pytest.approx(pair, abs=1e-4) for pair in theirs["choice"]]


def test_a_block_diffusion_checkpoint_runs_every_kind_of_request(responses):
    exact, orders = (
        responses("bd3lm", f"checkpoint={PUBLISHED},estimator={name},draws=32")
        for name in ("exact", "orders")
    )
    assert exact["rolling"] == pytest.approx(orders["rolling"], rel=0.01) and max(exact["rolling"]) < 0
    assert [score for score, _ in exact["choice"]] == pytest.approx(
        [score for score, _ in orders["choice"]], rel=0.02
    )
    assert exact["until"] == orders["until"] and len(exact["until"]) == 3
