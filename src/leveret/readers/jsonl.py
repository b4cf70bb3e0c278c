"""Read JSON Lines with Python's parser, so that every value keeps its JSON type.

That parser is slow at numbers, so if Arrow is installed it parses the vector column of every batch
after the first. Arrow would coerce the types of other fields, so Python still parses those, from
lines whose vector is removed. Any irregularity falls back to Python, which reports it. Python
alone takes 1.7 to 2.9 times the CPU time, at widths 8 and 128, with or without metadata.
"""

import json
import re
from collections.abc import Collection, Iterator
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from leveret.errors import FormatError, InputError
from leveret.inputs.frames import SAMPLE_ROWS, as_array, unwrap_vector
from leveret.readers.arrow_values import extract_vectors, import_arrow
from leveret.readers.base import BATCH_VALUES, ColumnRoles, Record, TableReader, VectorSink
from leveret.readers.cells import convert_to_text, normalize_record
from leveret.readers.lines import enumerate_nonblank, read_lines

_DECODER = json.JSONDecoder(parse_constant=lambda _: None)  # NaN and Infinity become null
_BARE_LIST_COLUMN = "vector"  # the column name for lines that are bare lists
_ParsedBatch = tuple[NDArray[Any], list[Any], list[Record]]  # the vectors, ids and metadata


class JsonLinesReader(TableReader):
    def read_sample(self) -> dict[str, list[Any]]:
        lines = self._iter_lines(range(SAMPLE_ROWS))
        records = [parse_object(self.path, *line, _BARE_LIST_COLUMN) for line in lines]
        names = dict.fromkeys(name for record in records for name in record)
        return {name: [record.get(name) for record in records] for name in names}

    def count_rows(self) -> int:
        return sum(map(bool, map(str.lstrip, read_lines(self.path))))

    def iter_records(
        self, id_column: str | None = None, text_columns: Collection[str] = ()
    ) -> Iterator[Record]:
        for line in enumerate_nonblank(read_lines(self.path)):
            yield normalize_record(parse_object(self.path, *line), id_column, text_columns)

    def scan(self, roles: ColumnRoles, rows: range, sink: VectorSink) -> tuple[Any, list[Record]]:
        remaining = islice(filter(str.lstrip, read_lines(self.path)), rows.start, rows.stop)
        # Numbering a narrow line costs as much as Arrow's parsing, so Python reads its own copy.
        numbered, numbered_row = self._iter_lines(rows), rows.start
        first_row, batch_size = rows.start, SAMPLE_ROWS
        ids: list[Any] = []
        metadata: list[Record] = []
        while lines := list(islice(remaining, batch_size)):
            parsed = None
            if first_row > rows.start and roles.is_list and find_spec("pyarrow") is not None:
                parsed = _parse_with_arrow(lines, roles, ids)
            if parsed is None:
                skipped, numbered_row = first_row - numbered_row, first_row + len(lines)
                batch = list(islice(numbered, skipped, skipped + len(lines)))
                parsed = self._parse_with_python(batch, roles, first_row)
            matrix, keys, records = parsed
            sink(matrix)
            ids += map(convert_to_text, keys) if roles.id_column in roles.text_columns else keys
            if roles.with_metadata and (metadata or any(records)):
                metadata += ({} for _ in range(first_row - rows.start - len(metadata)))
                records = records or [{} for _ in lines]
                metadata += (normalize_record(r, None, roles.text_columns) for r in records)
            first_row += len(lines)
            batch_size = BATCH_VALUES // 2 // (matrix.shape[1] + 1) + 1
        return ids, metadata

    def _iter_lines(self, rows: range) -> Iterator[tuple[int, str]]:
        return islice(enumerate_nonblank(read_lines(self.path)), rows.start, rows.stop)

    def _parse_with_python(
        self, lines: list[tuple[int, str]], roles: ColumnRoles, first_row: int
    ) -> _ParsedBatch:
        records = [parse_object(self.path, *line, _BARE_LIST_COLUMN) for line in lines]
        cells = [[record.pop(name, None) for name in roles.vector_columns] for record in records]
        try:
            if roles.is_list:
                cells = [unwrap_vector(c[0], "row", row) for row, c in enumerate(cells, first_row)]
            matrix = _to_matrix(cells, roles, first_row)
        except InputError as error:
            if not roles.is_list or "in the column" in str(error):
                raise
            raise InputError(f"{error} in the column {roles.vector_columns[0]!r}") from None
        return matrix, _pop_ids(records, roles), records


def _pop_ids(records: list[Record], roles: ColumnRoles) -> list[Any]:
    return [record.pop(roles.id_column, None) for record in records] if roles.id_column else []


def _parse_with_arrow(lines: list[str], roles: ColumnRoles, ids: list[Any]) -> _ParsedBatch | None:
    """Parse `lines`, or return None if any is irregular. The earlier `ids` give the id type."""
    pa, name, text = import_arrow(), roles.vector_columns[0], "".join(lines)
    vector_field = {name: pa.list_(pa.type_for_alias(roles.number_type))}
    id_type = pa.int64() if ids and type(ids[0]) is int else pa.string()
    fields = vector_field | ({roles.id_column: id_type} if roles.id_column else {})
    try:
        if (table := _read_arrow_table(text, fields, roles.with_metadata)) is not None:
            keys = table[roles.id_column].to_pylist() if roles.id_column else []
            records: list[Any] = []
        else:
            list_start = re.compile(rf"{re.escape(json.dumps(name))}\s*:\s*\[")
            records = _DECODER.decode(f"[{','.join(_strip_lists(lines, list_start))}]")
            # If a vector remains, the list that was stripped was a nested field of the same name.
            if any(type(record) is not dict or record.pop(name, None) != [] for record in records):
                return None
            table, keys = _read_arrow_table(text, vector_field, False), _pop_ids(records, roles)
        if table is None or len(table) != len(lines) or len(records) not in (0, len(lines)):
            return None
        matrix = as_array(table[name], "row")
    except (ValueError, RecursionError, pa.ArrowException):
        return None
    return (matrix, keys, records) if np.isfinite(matrix).all() else None


def _read_arrow_table(text: str, fields: dict[Any, Any], is_strict: bool) -> Any:
    """Return `fields` as a table, or None for another type or, if `is_strict`, an extra field."""
    pa, arrow_json = import_arrow(), import_arrow(".json")
    policy = "error" if is_strict else "ignore"
    options = arrow_json.ParseOptions(pa.schema(fields), unexpected_field_behavior=policy)
    try:
        return arrow_json.read_json(pa.BufferReader(text.encode()), None, options)
    except pa.ArrowException:
        return None


def _strip_lists(lines: list[str], list_start: re.Pattern[str]) -> Iterator[str]:
    """Yield each line with the list after `list_start` emptied. Raise ValueError if it has none."""
    for line in lines:
        if (match := list_start.search(line)) is None:
            raise ValueError
        yield line[: match.end()] + line[line.index("]", match.end()) :]


def parse_object(path: Path, number: int, line: str, list_name: str | None = None) -> Record:
    """Parse line `number` as a JSON object. Given `list_name`, a bare list is that one field."""
    try:
        value = _DECODER.decode(line)
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", error)
        raise FormatError(
            f"line {number} of {path} is not JSON ({reason}); JSON Lines has one object per line"
        ) from error
    if type(value) is list and list_name is not None:
        return {list_name: value}
    if type(value) is not dict:
        raise FormatError(f"line {number} of {path} is not a JSON object")
    return value


def _to_matrix(rows: list[Any], roles: ColumnRoles, first_row: int) -> NDArray[Any]:
    """Return `rows` as a matrix, or raise InputError that names the first invalid row."""
    if all(type(row) is str for row in rows):
        batch = import_arrow().record_batch([rows], roles.vector_columns)
        return extract_vectors(batch, roles, first_row)
    try:
        matrix = np.array(rows)
        if matrix.ndim == 2 and matrix.dtype.kind in "biuf":
            return matrix if matrix.dtype == bool else matrix.astype(roles.number_type, copy=False)
    except ValueError:
        pass
    for number, row in enumerate(rows, first_row):
        row = row.tolist() if isinstance(row, np.ndarray) else row
        if row is None or (type(row) is list and None in row):
            raise InputError(f"row {number} has a missing value")
        if type(row) is not list:
            raise InputError(f"row {number} has {row!r:.40} instead of a list of numbers")
        if len(row) != len(rows[0]):
            raise InputError(f"row {number} has width {len(row)}, not {len(rows[0])}")
        for value in row:
            if not isinstance(value, int | float) or abs(value) > 1e308:
                raise InputError(f"row {number} has {value!r:.40} instead of a number")
    return np.array(rows, np.float64)  # some integer exceeds 64 bits
