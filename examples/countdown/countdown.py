"""Countdown: reach a target from a few numbers, using each once (Ye et al., arXiv:2410.14157).

`python countdown.py` writes the problems. The last number of "15,44,79,50" is the target, and an answer is
"44-15=29,79-29=50". Every step gives a positive whole number.
"""

import argparse
import json
import operator
import random
import re
from fractions import Fraction
from pathlib import Path

import bd3lm

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
# A tenth of the targets are held out: those of the test problems that the authors have published.
HELD_OUT = {22, 24, 25, 30, 32, 50, 65, 67, 96}
TRAINED = set(range(10, 101)) - HELD_OUT


def is_solution(problem: str, answer: str) -> bool:
    *numbers, target = map(Fraction, problem.split(","))
    for step in answer.split(","):
        if not (match := re.fullmatch(r"([1-9][0-9]*)([-+*/])([1-9][0-9]*)=([1-9][0-9]*)", step)):
            return False
        left, right, result = map(Fraction, match.group(1, 3, 4))
        for used in (left, right):
            if used not in numbers:
                return False
            numbers.remove(used)
        if OPERATIONS[match[2]](left, right) != result:
            return False
        numbers.append(result)
    return numbers == [target]


def reaches_target(prompts: list[str], completions: list[str], **unused: object) -> list[float]:
    """Any right calculation counts, and not only the record's own."""
    return [float(is_solution(*pair)) for pair in zip(prompts, completions, strict=True)]


@bd3lm.register("reweighted")
class Reweighted(bd3lm.Objective):
    """The paper's loss: the sum over the masks of (1 - rate + 1/20) * (1 - p) ** gamma * -log p."""

    gamma: float = 2.0

    def loss(self, head, hidden, streams):
        total = 0
        for states, targets in zip(hidden, streams, strict=True):
            cost = self.costs(head, states, targets)
            flat = targets.weight * targets.rate  # The weight without its 1 / rate.
            total = total + (flat * (1.05 - targets.rate) * (1 - (-cost).exp()) ** self.gamma * cost).sum()
        return {"loss": total}


def problem(count: int, targets: set[int], rng: random.Random) -> dict[str, str]:
    """Combine random numbers at random, until that ends at one of the `targets`."""
    while True:
        given = rng.choices(range(1, 100), k=count)
        numbers, steps = list(map(Fraction, given)), []
        while len(numbers) > 1:
            left, right = (numbers.pop(rng.randrange(len(numbers))) for _ in range(2))
            sign = rng.choice(list(OPERATIONS))
            result = OPERATIONS[sign](left, right)
            if result <= 0 or result.denominator > 1:
                break
            numbers.append(result)
            steps.append(f"{left}{sign}{right}={result}")
        if len(steps) == count - 1 and numbers[0] in targets:
            return {"input": ",".join(map(str, [*given, *numbers])), "output": ",".join(steps)}


def write(folder: Path, numbers: int, examples: int, tests: int) -> None:
    rng = random.Random(0)
    folder.mkdir(parents=True, exist_ok=True)
    for name, count, own in (("test", tests, HELD_OUT), ("train", examples, TRAINED)):
        lines = (json.dumps(problem(numbers, own, rng)) + "\n" for _ in range(count))
        (folder / f"{name}.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("problems"))
    parser.add_argument("--numbers", type=int, choices=(3, 4), default=3)
    parser.add_argument("--examples", type=int, default=500_000)
    parser.add_argument("--tests", type=int, default=1_000)
    write(**vars(parser.parse_args()))
