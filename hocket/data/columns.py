"""Puts a batch's results beside its own columns, which never pass through Python."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pyarrow as pa

from hocket.data.values import Row, RowError, plain

_REFUSED = (pa.ArrowException, TypeError, ValueError, OverflowError)


def check_clashes(own: Iterable[str], added: Iterable[str]) -> None:
    for name in sorted(set(own) & set(added)):
        raise ValueError(
            f"the dataset has a column {name!r}, which the stage would add too: "
            "rename it, or give build_processor a prefix"
        )


class Columns:
    """The columns that a stage adds. Each keeps its type, whatever a batch's rows hold."""

    def __init__(self, declared: Mapping[str, pa.DataType], error: str) -> None:
        self._declared = declared
        self._inferred: dict[str, pa.DataType] = {}
        self._error = error

    def fail(self, result: Row, error: RowError) -> None:
        """A row keeps its first error. Arrow holds only valid Unicode."""
        if result.get(self._error) is None:
            result[self._error] = str(error).encode(errors="backslashreplace").decode()

    def append(self, table: pa.Table, results: Sequence[Row]) -> pa.Table:
        found = dict.fromkeys(name for result in results for name in result)
        names = list({**self._declared, **self._inferred, **found})
        names.remove(self._error)
        for name in *names, self._error:  # It is last, since a value of the others may fail.
            table = table.append_column(name, self._array(name, results))
        return table

    def _array(self, name: str, results: Sequence[Row]) -> pa.Array:
        values = [result.get(name) for result in results]
        kind = self._declared.get(name) or self._infer(name, values)
        try:
            return _exactly(values, kind)
        except _REFUSED:
            return pa.concat_arrays([self._cell(name, result, kind) for result in results])

    def _cell(self, name: str, result: Row, kind: pa.DataType) -> pa.Array:
        try:
            return _exactly([plain(result.get(name))], kind)
        except _REFUSED as error:
            self.fail(result, RowError(f"postprocess: {name!r} must be of type {kind}: {error}"))
            return pa.nulls(1, kind)

    def _infer(self, name: str, values: list[Any]) -> pa.DataType:
        """The narrowest type that holds these values and those of earlier batches."""
        kind = self._inferred.get(name, pa.null())
        try:
            kind = _wider(kind, pa.array(values).type)
        except _REFUSED:
            for value in values:
                try:
                    kind = _wider(kind, pa.array([value]).type)
                except _REFUSED:
                    continue  # Its row fails when the column is built.
        self._inferred[name] = kind
        return kind


def _exactly(values: list[Any], kind: pa.DataType) -> pa.Array:
    """Arrow would cut 1.5 to 1, and read a text as a list of its letters."""
    if pa.types.is_integer(kind):
        if any(isinstance(value, float) and not value.is_integer() for value in values):
            raise ValueError("it is not a whole number")
    elif pa.types.is_nested(kind) and any(isinstance(value, str) for value in values):
        raise TypeError("it is a text")
    return pa.array(values, kind)


def _wider(first: pa.DataType, second: pa.DataType) -> pa.DataType:
    schemas = [pa.schema({"column": kind}) for kind in (first, second)]
    return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
