"""The steps from a batch to its requests, and from their results to the batch that comes out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from hocket.data.columns import Columns, check_clashes
from hocket.data.tasks import Request, Task, read_request
from hocket.data.values import Row, RowError, call_on, plain, read_rows
from hocket.params import SamplingParams

RowFunction = Callable[[Row], Mapping[str, Any]]


@dataclass(frozen=True)
class Prepared:
    request: Request | RowError
    row: Row
    extras: Row  # what `preprocess` returned beside the row's own columns


@dataclass(frozen=True)
class Recipe:
    task: Task
    preprocess: RowFunction | None
    postprocess: RowFunction | None
    postprocess_schema: pa.Schema
    prefix: str

    def __post_init__(self) -> None:
        for name in self._own_types.keys() & set(self.postprocess_schema.names):
            raise ValueError(
                f"postprocess_schema has {name!r}, which the stage adds itself: "
                "rename it, or give build_processor a prefix"
            )

    def columns(self) -> Columns:
        return Columns(self._types, error=f"{self.prefix}error")

    def check(self, names: Sequence[str]) -> None:
        """Refuses a dataset by the names of its columns."""
        check_clashes(names, self._types)
        if not (self.preprocess or set(names) & set(self.task.INPUTS)):
            wanted = " or ".join(map(repr, self.task.INPUTS))
            raise ValueError(
                f"without preprocess, the dataset needs a column {wanted}; it has {list(names)}"
            )

    def prepare(self, table: pa.Table) -> list[Prepared]:
        self.check(table.column_names)
        if not (self.preprocess or self.postprocess):
            keys = (*self.task.INPUTS, *self.task.KEYS)
            table = table.select([name for name in table.column_names if name in keys])
        return [self._prepare(row) for row in read_rows(table)]

    def finish(self, prepared: Prepared, outcome: Row | RowError, columns: Columns) -> Row:
        """The row's values in the added columns."""
        result: Row = {}
        try:
            if isinstance(outcome, RowError):
                raise outcome
            result |= {self.prefix + name: value for name, value in outcome.items()}
            result[f"{self.prefix}error"] = None
            if self.postprocess:
                result |= self._postprocessed(self.postprocess, prepared, result)
        except RowError as error:
            columns.fail(result, error)
        return result

    @property
    def _types(self) -> dict[str, pa.DataType]:
        return {field.name: field.type for field in self.postprocess_schema} | self._own_types

    @property
    def _own_types(self) -> dict[str, pa.DataType]:
        ours = self.task.COLUMNS | {"error": pa.string()}
        return {self.prefix + name: kind for name, kind in ours.items()}

    def _prepare(self, row: Row | RowError) -> Prepared:
        if isinstance(row, RowError):
            return Prepared(row, {}, {})
        try:
            given = call_on(row, self.preprocess, "preprocess") if self.preprocess else row
            extras = {key: value for key, value in given.items() if key not in row}
            for key in extras.keys() & SamplingParams.__struct_fields__:
                raise RowError(f"preprocess: {key!r} belongs in 'sampling_params'")
            return Prepared(read_request(self.task, given, row), row, extras)
        except RowError as error:
            return Prepared(error, row, {})

    def _postprocessed(self, postprocess: RowFunction, prepared: Prepared, result: Row) -> Row:
        returned = call_on(prepared.extras | prepared.row | result, postprocess, "postprocess")
        added = {}
        for name, value in returned.items():
            if not isinstance(name, str):
                raise RowError(f"postprocess: a column's name must be a text, not {name!r}")
            if name in prepared.row:
                _check_unchanged(name, prepared.row[name], value)
            elif not self._is_carried(name, value, prepared):
                added[name] = value
        return added

    def _is_carried(self, name: str, value: Any, prepared: Prepared) -> bool:
        """`{**row, ...}` carries the request along, whose shape may differ from row to row."""
        is_request = name in self.task.KEYS or name == "messages"
        is_wanted = name in self.postprocess_schema.names
        return is_request and not is_wanted and value is prepared.extras.get(name)


def _check_unchanged(name: str, own: Any, returned: Any) -> None:
    """A row that fails would keep its old value among the new ones."""
    if returned is not own and plain(returned) != plain(own):
        raise ValueError(
            f"postprocess changes the dataset's own column {name!r}: return it under another name"
        )
