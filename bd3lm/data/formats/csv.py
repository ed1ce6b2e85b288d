"""CSV and TSV files as a stream of records. No cell is converted: `NA` is text.

The header decides the delimiter. `csv.Sniffer` and CleverCSV go by the cells, and misread text that is full
of commas or quotes.
"""

import csv
import itertools
import logging
import re
from collections.abc import Collection, Iterator
from typing import Any

from bd3lm.data import text_files
from bd3lm.data.documents import field_key
from bd3lm.data.text_files import TextFile
from bd3lm.errors import UserError

log = logging.getLogger(__name__)

_HEAD_LINES = 30
Lines = list[tuple[int, str]]


def cells(line: str, delimiter: str) -> list[str]:
    return [field_key(cell) for cell in next(csv.reader([line], delimiter=delimiter), [])]


def guess_header(lines: Lines, delimiters: str) -> tuple[int, str] | None:
    """Find a header without a known name. It is the first line that is no title, if that holds names."""
    for (number, line), (following, below) in itertools.pairwise(lines):
        delimiter = max(delimiters, key=lambda d: len(cells(line, d)))
        names, width = cells(line, delimiter), max(len(cells(below, d)) for d in delimiters)
        if len(names) == 1 == width and number == lines[0][0] and following == number + 1:
            is_name = len(line) <= 40 and len(line.split()) <= 3 and line.strip()[-1] not in ".!?"
            return (number, delimiter) if is_name else None
        if len(names) == 2 and not names[0] and names[1] and cells(below, delimiter)[0].isdigit():
            return number, delimiter  # pandas' index has no name.
        is_title = following > number + 1 and following + 1 in dict(lines)
        if sum(map(bool, names)) > 1 and len(names) >= len(cells(below, delimiter)) and not is_title:
            is_data = any(re.fullmatch(r"[-+]?\d+[.,]\d+|.{100,}|.*[.!]", name) for name in names)
            return None if is_data or names[0].isdigit() else (number, delimiter)
    return None


def _find_header(file: TextFile, tabs: bool, wanted: Collection[str]) -> tuple[int, str]:
    """Return the number of lines above the header, and the delimiter."""
    head = list(itertools.islice(file.lines(), _HEAD_LINES))
    delimiters = "\t,;|" if tabs else ",;\t|"
    top = next((number for number, line in enumerate(head) if line.strip(delimiters + " \n")), 0)
    if head and (hint := re.fullmatch(r'"?sep=(.)"?\s*', head[top])):  # Excel's.
        delimiters, top = hint[1], top + 1

    for number, line in enumerate(head[top:], start=top):
        naming = [d for d in delimiters if set(cells(line, d)).intersection(wanted)]
        if naming:
            delimiter = max(naming, key=lambda d: len(cells(line, d)))
            width, above = len(cells(line, delimiter)), cells(head[number - 1], delimiter)
            if number > top and sum(map(bool, above)) == width > 1:
                raise UserError(
                    f"{file.path}, line {number + 1}: this may be the header, or a row below another. "
                    "Name the column with data.text_field, or put a blank line below the title."
                )
            return number, delimiter
    filled = [(n, line) for n, line in enumerate(head) if n >= top and line.strip(delimiters + " \n")]
    if guessed := guess_header(filled, delimiters):
        return guessed
    raise UserError(
        f"{file.path}, line {top + 1}: found no header with a column named {' or '.join(sorted(wanted))}. "
        "Add one, or name the column with data.text_field or data.prompt_field."
    )


def _is_unquoted_tsv(file: TextFile, above: int) -> bool:
    """Return whether each line is a row, and some quote cannot be a spreadsheet's. Quotes are then text."""
    widths, stray = set(), False
    for line in filter(str.strip, itertools.islice(file.lines(), above, None)):
        cells = line.removesuffix("\n").split("\t")
        widths.add(len(cells))
        stray |= any(cell[:1] == '"' and not re.fullmatch(r'"(?:[^"]++|"")*+"', cell) for cell in cells)
        if len(widths) > 1:
            return False
    return stray and widths != {1}


def csv_records(file: TextFile, tabs: bool, wanted: Collection[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield (line, record) for each row below the header, which names one of the `wanted` columns."""
    csv.field_size_limit(text_files.MAX_DOCUMENT_CHARS)
    above, delimiter = _find_header(file, tabs, wanted)
    if above:
        log.warning("%s: the header is on line %d; what stands above it is left out.", file.path, above + 1)
    lines = itertools.islice(file.lines(), above, None)
    header = next(lines)
    spaced = delimiter in header and header.count(delimiter + " ") == header.count(delimiter)
    quoting: Any = (
        csv.QUOTE_NONE if delimiter == "\t" and _is_unquoted_tsv(file, above) else csv.QUOTE_MINIMAL
    )
    reader = csv.reader(
        itertools.chain([header], lines),
        delimiter=delimiter,
        quoting=quoting,
        strict=True,
        skipinitialspace=spaced,
    )
    names: list[str] = []
    while True:
        line = above + reader.line_num + 1
        try:
            row = next(reader, None)
        except csv.Error as error:
            raise UserError(
                f"{file.path}, line {line}: {error}. A cell that starts with a quote must end with "
                "one, with those inside it doubled."
            ) from None
        if row is None:
            return
        if not names:
            names = row
            keys = [field_key(name) for name in names]
            if twice := [key for key in wanted if keys.count(key) > 1]:
                raise UserError(f"{file.path}, line {line}: two columns are named {twice[0]}.")
        elif any(cell.strip() for cell in row) and (row != names or len(names) == 1):
            record = dict(zip(names, row, strict=False))
            unnamed = any(cell.strip() for name, cell in zip(names[1:], row[1:], strict=False) if not name)
            if len(row) < len(names) - names[1:].count("") or any(row[len(names) :]) or unnamed:
                raise UserError(
                    f"{file.path}, line {line}: {len(row)} cells do not fit the header's "
                    f"{sum(map(bool, names))} names. Quote cells that hold {delimiter!r} or a line break."
                )
            yield line, record
