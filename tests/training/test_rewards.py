"""What a reward makes of a completion and of a record."""

import sys
from decimal import Decimal
from pathlib import Path

import pytest

import bd3lm
from bd3lm.evaluation.tasks.numbers import last_number, target_number
from bd3lm.evaluation.tasks.rewards import BUILT_IN
from tests.data.reading import CASES, write
from tests.helpers import lines
from tests.scripted import save_thinker

REWARDS = """
import dataclasses

def sums_only(task, **unused):
    return [1.0 if kind == "sum" else None for kind in task]

def rhymes_only(task, **unused):
    return [0.5 if kind == "rhyme" else None for kind in task]

def has_tests(tests, **unused):
    return [float(each is not None) for each in tests]

@dataclasses.dataclass
class Constant:
    value: float

    def __call__(self, completions, **unused):
        return [self.value] * len(completions)

half = Constant(0.5)
"""


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("3 + 4 = 7.\n#### 1,234", "1234"),
        ("It costs $18.50.", "18.5"),
        ("down by -3", "-3"),
        ("10-3", "3"),
        ("1,2,3", "3"),
        ("about .5", "0.5"),
        ("a loss: -$5", "-5"),
        (r"\boxed{-\$8}", "-8"),
        (r"\boxed{1{,}234}", "1234"),
        (r"\boxed{45} eggs, by rule 3.", "45"),
        (r"2\,500", "2500"),
        ("余额为-6", "-6"),
        (r"\frac{1}{2} of it is 7", "7"),
        ("it is \u20134", "-4"),
        ("1e-05", "0.00001"),
        ("1.234E+3", "1234"),
        (r"90^\circ", "90"),
        *((part, None) for part in ("3/4", "7:45", "2^3", r"5\sqrt{3}", r"2\pi", "2 500", "3 million")),
        (r"so $\frac{1}{1234}$.", None),
        (r"\boxed{3, 4}", None),
        ("__import__('os')", None),
    ],
)
def test_the_number_of_a_completion(text, number):
    assert last_number(text) == (number and Decimal(number))
    assert BUILT_IN["number"](text, "#### 1234.0") == (number == "1234")


@pytest.mark.parametrize(
    ("response", "number"),
    [
        ("033", 33),
        ("It is 45.", 45),
        ("5 * 9 = 45\n#### 45", 45),
        (r"Nine a day gives \boxed{45} eggs, by rule 3.", 45),
        (r"so $\boxed{\textbf{(204) }}$. ~solver2024", 204),
        (r"\framebox{371}, or \boxed{371} in 2 steps", 371),
    ],
)
def test_the_number_of_a_response(response, number):
    assert target_number(response) == number


@pytest.mark.parametrize(
    "response",
    [
        *("2,5", "1.234,5", "1\xa0205", "1/5", "(5)", "($1,205)", "5-", "#DIV/0!", "7:45", r"5\sqrt{3}"),
        *("5x", "x + 5", "", "none", r"\boxed{4} or \boxed{5}", "5 apples on 2 days"),
    ],
)
def test_a_response_is_not_taken_for_some_of_its_digits(response):
    with pytest.raises(ValueError, match="not one number"):
        BUILT_IN["number"]("5", response)


@pytest.mark.parametrize(
    ("response", "right", "wrong"),
    [
        (r"5\sqrt{3}", r"So it is $\boxed{\sqrt{75}}$.", r"\boxed{3}"),
        ("1/2", r"\boxed{0.5}", r"\boxed{2}"),
        (r"Nine a day gives \boxed{45} eggs, by rule 3.", "The answer is 45.", "The answer is 3."),
        ("5 * 9 = 45\n#### 45", "45", "9"),
        (r"$x^2 - 1$", r"\boxed{(x - 1)(x + 1)}", r"\boxed{-1}"),
    ],
)
def test_math_compares_values(response, right, wrong):
    assert BUILT_IN["math"](right, response) and not BUILT_IN["math"](wrong, response)


def test_math_refuses_a_solution_that_marks_no_answer():
    with pytest.raises(ValueError, match="no formula"):
        BUILT_IN["math"]("3", "Nine a day gives 45 eggs, by rule 3.")


@pytest.fixture
def on():
    """The arguments of one step on a file, from a model that thinks and then answers `It is 7.`"""
    Path("own.py").write_text(REWARDS)
    save_thinker("thinker")
    return lambda path, *more: [
        *("mode=rl", "model=pretrained", "model.name_or_path=thinker", "algo=ar", "model.length=128"),
        *("data=files", f"data.train={path}", f"data.valid={path}", "imports=[own.py]", "rl.group_size=2"),
        *("trainer.max_steps=1", "loader.batch_size=2", "sampling.max_new_tokens=12"),
        *("logging.tensorboard=false", *more),
    ]


def first(key, folder="run"):
    return [line[key] for line in lines(f"{folder}/completions/step-0.jsonl")]


@pytest.mark.parametrize(
    ("case", "more", "rewards"),
    [
        ("optional_field.jsonl", "rl.reward=has_tests loader.eval_batch_size=1", [1, 0, 0]),
        ("two_tasks.jsonl", "rl.reward=[sums_only,rhymes_only]", [1, 0.5]),
        ("two_tasks.jsonl", "rl.reward=half", [0.5, 0.5]),
        ("template_kwargs.jsonl", "data.response_field=answer", [1, 1]),
        ("rendered_prompt.jsonl", "data.response_field=answer data.parse_special=true", [1, 1]),
        ("nested_answer.parquet", "data.response_field=reward_model.ground_truth rl.reward=number", [1, 1]),
    ],
)
def test_records_as_other_trainers_take_them(run, on, case, more, rewards):
    run("run", *on(CASES / case, *more.split()))
    assert first("reward") == rewards


def test_a_reward_is_averaged_where_it_applies(run, on):
    result = run("run", *on(CASES / "two_tasks.jsonl", "rl.reward=[sums_only,rhymes_only]"))
    assert first("reward_sums_only") == [1, None]
    assert (result["val_reward_sums_only"], result["val_reward_rhymes_only"]) == (1, 0.5)


@pytest.mark.parametrize(
    ("case", "more", "message"),
    [
        ("gold_not_a_number.jsonl", "data.response_field=answer rl.reward=number", "rl.reward=math"),
        ("rendered_prompt.jsonl", "data.response_field=answer", "data.parse_special"),
        ("two_tasks.jsonl", "rl.reward=sums_only", "No reward applies"),
    ],
)
def test_what_a_reward_cannot_judge_is_refused(refused, on, case, more, message):
    assert message in refused(*on(CASES / case, *more.split()))


def test_math_runs_in_a_job_and_names_its_extra(run, refused, on, monkeypatch):
    asked = [{"role": "user", "content": "Three and four?"}]
    records = [{"prompt": asked, "answer": answer} for answer in (r"\frac{14}{2}", r"\sqrt{7}")]
    arguments = on(write("sums.jsonl", *records), "data.response_field=answer", "rl.reward=math")
    run("run", *arguments)
    assert first("reward") == [1, 0]
    monkeypatch.setitem(sys.modules, "math_verify", None)
    assert "`math` extra" in refused(*arguments)


@pytest.mark.parametrize("edited", ["own.py", "amounts.py"])
def test_an_edited_reward_stops_a_resume_and_counts_in_a_new_run(on, edited):
    Path("amounts.py").write_text("AMOUNT = 0.5\n")
    Path("own.py").write_text(
        "from amounts import AMOUNT\n" + REWARDS.replace("(0.5)", "(AMOUNT - 0.5 + 0.5)")
    )
    arguments = on(CASES / "two_tasks.jsonl", "rl.reward=half")
    before = bd3lm.run(*arguments, "hydra.run.dir=run").metrics

    Path(edited).write_text(Path(edited).read_text() + "\n# A comment changes nothing.\n")
    assert bd3lm.run(*arguments, "hydra.run.dir=run", "trainer.max_steps=2").metrics["step"] == 2

    Path(edited).write_text(Path(edited).read_text().replace("+ 0.5", "+ 0.7").replace("= 0.5", "= 0.7"))
    with pytest.raises(bd3lm.UserError, match="the code of the reward has been edited"):
        bd3lm.run(*arguments, "hydra.run.dir=run", "trainer.max_steps=3")
    after = bd3lm.run(*arguments, "hydra.run.dir=new").metrics
    assert (before["val_reward"], after["val_reward"]) == pytest.approx((0.5, 0.7))
    assert before["reward_hash"] != after["reward_hash"]


def test_each_folder_gives_its_reward_its_own_neighbours(on):
    for amount in (1, 2):
        Path(f"study{amount}").mkdir()
        Path(f"study{amount}/amounts.py").write_text(f"AMOUNT = {amount}\n")
        code = "from amounts import AMOUNT\n" + REWARDS.replace("(0.5)", "(AMOUNT)")
        Path(f"study{amount}/own.py").write_text(code)
    for amount in (1, 2, 1):
        arguments = on(CASES / "two_tasks.jsonl", "rl.reward=half", f"imports=[study{amount}/own.py]")
        assert bd3lm.run(*arguments).metrics["val_reward"] == amount
