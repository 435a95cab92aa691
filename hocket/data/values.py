"""Arrow's rows as Python values, and the values of Arrow, pandas and numpy as plain ones."""

import math
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from ray.data.block import BlockAccessor

Row = dict[str, Any]


class RowError(Exception):
    """Why one row has no result. It goes into the row's `error`."""

    @classmethod
    def of(cls, step: str, error: Exception) -> "RowError":
        return cls(f"{step}: {type(error).__name__}: {error}")


class _Struct(dict[str, Any]):
    """From a struct column, which gives every row the keys of all rows: None is a key left out."""


def read_rows(table: pa.Table) -> list[Row | RowError]:
    """As `Dataset.map` would see them. Python cannot hold every value that Arrow can."""
    if not table.num_columns:
        return [{} for _ in range(table.num_rows)]
    try:
        rows: list[Any] = list(BlockAccessor.for_block(table).iter_rows(public_row_format=True))
    except (ValueError, OverflowError) as error:
        if table.num_rows == 1:
            return [RowError.of("the row cannot be read", error)]
        half = table.num_rows // 2
        return read_rows(table.slice(0, half)) + read_rows(table.slice(half))
    for field in table.schema:
        if _has_struct(field.type):
            for row in rows:
                row[field.name] = _marked(row[field.name])
    return rows


def is_missing(value: object) -> bool:
    if isinstance(value, float | np.floating):
        return math.isnan(value)
    return value is None or value is pd.NA or value is pd.NaT


def plain(value: Any) -> Any:
    """With lists for arrays, Python's own numbers, and None for whatever stands for no value."""
    if isinstance(value, str | int):
        return value
    if is_missing(value):
        return None
    if isinstance(value, Mapping):
        items = {key: plain(each) for key, each in value.items()}
        return without_nulls(items) if isinstance(value, _Struct) else items
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    if isinstance(value, np.ndarray | np.generic | pd.Series):
        return plain(value.tolist())
    if isinstance(value, pa.Scalar):
        return plain(_marked(value.as_py()))
    if isinstance(value, Decimal):
        return int(value) if value.is_finite() and value == value.to_integral() else float(value)
    return value


def without_nulls(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def call_on(row: Row, function: Callable[[Row], Any], name: str) -> Mapping[str, Any]:
    """What the user's function makes of a copy of the row."""
    try:
        returned = function(dict(row))
    except Exception as error:
        raise RowError.of(name, error) from None
    if not isinstance(returned, Mapping):
        raise RowError(f"{name}: must return a dict, not {type(returned).__name__}")
    return returned


def _has_struct(kind: pa.DataType) -> bool:
    inner = (kind.field(index).type for index in range(kind.num_fields))
    return pa.types.is_struct(kind) or any(map(_has_struct, inner))


def _marked(value: Any) -> Any:
    if isinstance(value, dict):
        return _Struct({key: _marked(each) for key, each in value.items()})
    if isinstance(value, list):
        return [_marked(each) for each in value]
    return value
