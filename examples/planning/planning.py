"""Paths in a star graph, and their reward. `python planning.py` writes the problems for each length of path.

A graph has the centre `a` and two arms of equal length. A prompt lists the edges in a random order, and then,
as a capital, the end of one arm. The answer is that arm:

    " am me ah hd ej dc J = = = ="  ->  " m e j"

Only the answer's first node is a choice, so a model that follows an arm without planning solves half.
Each word becomes one BPE token. The "=" fill the prompt up, so that the answer starts a block.
"""

import argparse
import itertools
import json
import random
from pathlib import Path

CENTRE, NODES = "a", "bcdefghijklmn"
LONGEST = 5  # Edges in an arm.
PROMPT_WORDS = 11  # With BOS they are 12 tokens, which every block size of the study divides.


def whole_path(completions: list[str], path: list[str], **unused: object) -> list[float]:
    return [float(text == right) for text, right in zip(completions, path, strict=True)]


def right_arm(completions: list[str], path: list[str], **unused: object) -> list[float]:
    """Score the first node alone. It tells a model that cannot plan from one that cannot follow an arm."""
    return [
        float(text.split()[:1] == right.split()[:1]) for text, right in zip(completions, path, strict=True)
    ]


def problem(edges: int, rng: random.Random) -> tuple[frozenset[str], dict[str, str]]:
    """Return a graph's edges, and the record that asks for one of its arms."""
    nodes = rng.sample(NODES, 2 * edges)
    arm, other = nodes[:edges], nodes[edges:]
    graph = [a + b for each in (arm, other) for a, b in itertools.pairwise([CENTRE, *each])]
    words = [*rng.sample(graph, len(graph)), arm[-1].upper()]
    words += ["="] * (PROMPT_WORDS - len(words))
    return frozenset(graph), {"graph": " " + " ".join(words), "path": " " + " ".join(arm)}


def write(folder: Path, examples: int, tests: int) -> None:
    """No held-out graph is trained on, in any order of its edges or with either goal."""
    folder.mkdir(parents=True, exist_ok=True)
    for edges in range(2, LONGEST + 1):
        rng, earlier = random.Random(edges), set[frozenset[str]]()
        for name, count in (("test", tests), ("valid", tests), ("train", examples)):
            drawn = (problem(edges, rng) for _ in itertools.count())
            part = list(itertools.islice((each for each in drawn if each[0] not in earlier), count))
            earlier.update(graph for graph, _ in part)
            lines = (json.dumps(record) + "\n" for _, record in part)
            (folder / f"{name}-{edges}.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("graphs"))
    parser.add_argument("--examples", type=int, default=100_000)
    parser.add_argument("--tests", type=int, default=1_000)
    write(**vars(parser.parse_args()))
