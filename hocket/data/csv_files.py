"""CSV files as a dataset of text columns, so that 01234 does not become a number.

Ray's own reader lets an unclosed quote swallow the rest of a file, and drops the cause of an error.
"""

import csv
import io
import sys
from collections.abc import Iterator
from itertools import islice

import pyarrow as pa
import ray.data
from ray.data.datasource import FileBasedDatasource, Partitioning, PartitionStyle

_BLOCK_ROWS = 10_000


def read_csv(path: str) -> ray.data.Dataset:
    return ray.data.read_datasource(_CsvFiles(path, partitioning=Partitioning(PartitionStyle.HIVE)))


def read_blocks(file: pa.NativeFile, path: str) -> Iterator[pa.Table]:
    csv.field_size_limit(sys.maxsize)
    rows = _rows(io.TextIOWrapper(file, "utf-8-sig", newline=""), path)
    names = [name or f"Unnamed: {index}" for index, name in enumerate(next(rows, []))]
    if len(set(names)) < len(names):
        raise ValueError(f"{path} has two columns of one name: {names}")
    while block := list(islice(rows, _BLOCK_ROWS)):
        columns = [pa.array(cells, pa.string()) for cells in zip(*block, strict=True)]
        yield pa.table(columns, names)


def _rows(text: io.TextIOWrapper, path: str) -> Iterator[list[str]]:
    """The header first. A spreadsheet saves an empty row as commas."""
    reader = csv.reader(text, strict=True)
    header: list[str] = []
    line = 1
    try:
        for cells in reader:
            if "".join(cells).strip():
                header = header or cells
                if len(cells) != len(header):
                    raise ValueError(
                        f"{path}, line {line}: commas part it into {len(cells)} cell(s), "
                        f"and the header into {header}"
                    )
                yield cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"{path}, line {line}: a quote does not end its cell ({error})") from None
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8; save it as that") from None


class _CsvFiles(FileBasedDatasource):
    def _read_stream(self, f: pa.NativeFile, path: str) -> Iterator[pa.Table]:
        return read_blocks(f, path)
