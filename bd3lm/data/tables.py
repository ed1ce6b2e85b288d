"""CSV, TSV, Parquet and Arrow files as a stream of records. No cell is converted: `NA` is text."""

import csv
import io
import itertools
import logging
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from bd3lm.data import decoding
from bd3lm.data.decoding import COMPRESSED, TextFile, open_bytes
from bd3lm.errors import UserError, first_line

log = logging.getLogger(__name__)

_HEAD_LINES = 30


def column_key(name: object) -> str:
    return str(name).strip().casefold()


def _find_header(file: TextFile, tabs: bool, wanted: Collection[str]) -> tuple[int, str]:
    """The number of lines above the header, and the delimiter."""
    head = list(itertools.islice(file.lines(), _HEAD_LINES))
    delimiters = "\t,;|" if tabs else ",;\t|"
    top = next((number for number, line in enumerate(head) if line.strip(delimiters + " \n")), 0)
    if head and (hint := re.fullmatch(r'"?sep=(.)"?\s*', head[top])):  # Excel's.
        delimiters, top = hint[1], top + 1

    def cells(line: str, delimiter: str) -> list[str]:
        return [column_key(cell) for cell in next(csv.reader([line], delimiter=delimiter), [])]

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
    # No known name: the header is the first line that looks like names and is as wide as the next.
    filled = [(n, line) for n, line in enumerate(head) if n >= top and line.strip(delimiters + " \n")]
    for (number, line), (_, below) in itertools.pairwise(filled):
        delimiter = max(delimiters, key=lambda d: len(cells(line, d)))
        names = cells(line, delimiter)
        short = all(
            len(name) <= 40 and len(name.split()) <= 3 and name[-1:] not in [*".!?"] for name in names
        )
        several = sum(map(bool, names)) > 1
        if short and (several or (number == top and len(cells(below, delimiter)) == 1 == len(names))):
            return number, delimiter
    raise UserError(
        f"{file.path}, line {top + 1}: found no header with a column named {' or '.join(sorted(wanted))}. "
        "Add one, or name the column with data.text_field."
    )


def _is_unquoted_tsv(file: TextFile, above: int) -> bool:
    """Whether each line is a row, and some quote cannot be a spreadsheet's. Quotes are then text."""
    widths, stray = set(), False
    for line in filter(str.strip, itertools.islice(file.lines(), above, None)):
        cells = line.removesuffix("\n").split("\t")
        widths.add(len(cells))
        stray |= any(cell[:1] == '"' and not re.fullmatch(r'"(?:[^"]++|"")*+"', cell) for cell in cells)
        if len(widths) > 1:
            return False
    return stray and widths != {1}


def csv_records(file: TextFile, tabs: bool, wanted: Collection[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """(line, record) for each row below the header, which names one of the `wanted` columns."""
    csv.field_size_limit(decoding.MAX_DOCUMENT_CHARS)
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
            keys = [column_key(name) for name in names]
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


def arrow_records(path: Path, parquet: bool) -> Iterator[tuple[int, dict[str, Any]]]:
    """(row, record) with the columns that can hold text or messages."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    def is_text(kind: Any) -> bool:
        if hasattr(kind, "value_type"):  # A list or a dictionary.
            return pa.types.is_struct(kind.value_type) or is_text(kind.value_type)
        return "string" in str(kind) and not pa.types.is_struct(kind)

    try:
        if path.suffix.lower() in COMPRESSED:
            with open_bytes(path) as file:  # Both formats need to seek.
                source = io.BytesIO(file.read())
        else:
            source = pa.memory_map(str(path)) if not parquet else pa.OSFile(str(path))
        if parquet:
            batches = pq.ParquetFile(source, pre_buffer=False, buffer_size=2**20).iter_batches(256)
        else:
            random_access = source.read(6) == b"ARROW1"
            source.seek(0)
            if random_access:
                reader = pa.ipc.open_file(source)
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                batches = pa.ipc.open_stream(source)
        row = itertools.count(1)
        for batch in batches:
            text = batch.select([field.name for field in batch.schema if is_text(field.type)])
            for start in range(0, len(text), 256):
                yield from ((next(row), record) for record in text.slice(start, 256).to_pylist())
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"Cannot read {path}: {first_line(error)}") from error
