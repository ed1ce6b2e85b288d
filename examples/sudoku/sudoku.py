"""Sudoku puzzles and their reward. `python sudoku.py` writes 6 by 6 grids, and `--size 9` the usual ones.

A puzzle is its cells, row by row, with a dot for each empty one. The answer is the whole grid. Every puzzle
is minimal: it has one solution, and would have several without any one of its clues.
"""

import argparse
import itertools
import json
import math
import random
from collections import Counter
from pathlib import Path


def solved(completions: list[str], solution: list[str], **unused: object) -> list[float]:
    """The reward is 1 for the whole grid. The solution is unique, so no other answer obeys the rules."""
    return [float(text == right) for text, right in zip(completions, solution, strict=True)]


class Board:
    """The geometry of a grid. A grid is a list of digits, with 0 for an empty cell."""

    def __init__(self, size: int) -> None:
        self.size, self.height = size, math.isqrt(size)  # A box is `height` by `width` cells.
        self.width = size // self.height
        places = [divmod(cell, size) for cell in range(size * size)]
        # Each cell lies in three units, which are numbered together: its row, its column and its box.
        self.units = [
            (row, size + column, 2 * size + row // self.height * self.height + column // self.width)
            for row, column in places
        ]

    def solve(
        self, grid: list[int], digits: list[int], barred: tuple[int, int] = (-1, 0)
    ) -> list[int] | None:
        """Return a solution, if there is one in which the cell `barred[0]` is not the digit `barred[1]`.

        The search fills in the cell with the fewest candidates, and tries the `digits` in their order.
        """
        grid, used = list(grid), [0] * (3 * self.size)  # For each unit, a bit for each of its digits.

        def toggle(cell: int, digit: int) -> None:
            for unit in self.units[cell]:
                used[unit] ^= 1 << digit

        def taken(cell: int) -> int:
            row, column, box = self.units[cell]
            return used[row] | used[column] | used[box] | (1 << barred[1] if cell == barred[0] else 0)

        def search(empty: list[int]) -> bool:
            if not empty:
                return True
            cell = max(empty, key=lambda each: taken(each).bit_count())
            ruled_out, rest = taken(cell), [each for each in empty if each != cell]
            for digit in digits:
                if not ruled_out >> digit & 1:
                    grid[cell] = digit
                    toggle(cell, digit)
                    if search(rest):
                        return True
                    toggle(cell, digit)
            return False

        for cell, digit in enumerate(grid):
            if digit:
                toggle(cell, digit)
        return grid if search([cell for cell, digit in enumerate(grid) if not digit]) else None

    def difficulty(self, puzzle: str) -> tuple[int, int]:
        """Fill in all singles at once, round by round. Return how many cells stay empty, and the rounds.

        A single is a cell's only candidate, or a candidate that no other cell of its row, column or box has.
        """
        grid, rounds = [int(mark.replace(".", "0")) for mark in puzzle], 0
        while True:
            placed = {(unit, digit) for cell, digit in enumerate(grid) for unit in self.units[cell]}
            candidates = [
                (cell, digit, [(unit, digit) for unit in self.units[cell]])
                for cell, digit in itertools.product(range(len(grid)), range(1, self.size + 1))
                if not grid[cell] and placed.isdisjoint((unit, digit) for unit in self.units[cell])
            ]
            rivals = Counter(key for cell, _, keys in candidates for key in [cell, *keys])
            singles = {cell: digit for cell, digit, keys in candidates if 1 in map(rivals.get, [cell, *keys])}
            if not singles:
                return grid.count(0), rounds
            grid, rounds = [singles.get(cell, digit) for cell, digit in enumerate(grid)], rounds + 1

    def new_puzzle(self, rng: random.Random) -> tuple[list[int], list[int]]:
        """Fill a grid at random, and then take away each clue that the others imply."""
        cells, digits, solution = self.size**2, list(range(1, self.size + 1)), None
        while solution is None:  # Each digit is put somewhere once, so that the search ends in another grid.
            start = dict(zip(rng.sample(range(cells), self.size), digits, strict=True))
            solution = self.solve(
                [start.get(cell, 0) for cell in range(cells)], rng.sample(digits, self.size)
            )
        puzzle = list(solution)
        for cell in rng.sample(range(cells), cells):
            puzzle[cell] = 0
            if self.solve(puzzle, digits, barred=(cell, solution[cell])):
                puzzle[cell] = solution[cell]
        return puzzle, solution

    def record(self, grids: tuple[list[int], list[int]], rng: random.Random) -> dict[str, str]:
        """Write a puzzle with its digits, rows and columns shuffled in a way that keeps the rules."""

        def lines(per_band: int) -> list[int]:
            bands = rng.sample(range(0, self.size, per_band), self.size // per_band)
            return [band + line for band in bands for line in rng.sample(range(per_band), per_band)]

        rows, columns = lines(self.height), lines(self.width)
        cells = [row * self.size + column for row in rows for column in columns]
        names = [".", *rng.sample("123456789"[: self.size], self.size)]
        puzzle, solution = ("".join([names[grid[cell]] for cell in cells]) for grid in grids)
        return {"puzzle": puzzle, "solution": solution}


def write(folder: Path, size: int, examples: int, originals: int, tests: int) -> None:
    """The training puzzles are shuffled copies of the `originals`. Each held-out puzzle is a new one."""
    board, rng = Board(size), random.Random(0)
    folder.mkdir(parents=True, exist_ok=True)
    found = [board.new_puzzle(rng) for _ in range(originals)]
    parts = {
        name: [board.record(board.new_puzzle(rng), rng) for _ in range(tests)] for name in ("valid", "test")
    }
    held_out = {record["solution"] for part in parts.values() for record in part}
    copies = (board.record(found[number % originals], rng) for number in range(examples))
    parts["train"] = [record for record in copies if record["solution"] not in held_out]
    ranked = sorted(parts["test"], key=lambda record: board.difficulty(record["puzzle"]), reverse=True)
    parts |= {"test-hardest": ranked[: tests // 10], "test-others": ranked[tests // 10 :]}
    for name, records in parts.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("puzzles"))
    parser.add_argument("--size", type=int, choices=(4, 6, 9), default=6)
    parser.add_argument("--examples", type=int, default=200_000)
    parser.add_argument("--originals", type=int, default=5_000)
    parser.add_argument("--tests", type=int, default=1_000)
    write(**vars(parser.parse_args()))
