"""Says what an input is, once it is known to hold no rows of requests."""

import re
from pathlib import Path

_HEAD_BYTES = 4096
_TABLES = "for tables there is the Ray Data stage, hocket.data.build_processor (docs/data.md)"
_ROWS = f"hocket batch reads JSON rows, and {_TABLES}"
_UNPACK = f"unpack it first; {_TABLES}"
_RECORDS = 'write it with to_json(orient="records", lines=True)'
# How such a file begins, what it is, and what to do. The first that matches counts.
_FORMS = (
    (rb"PAR1", "a Parquet file", _ROWS),
    (rb"ARROW1|\xff\xff\xff\xff", "an Arrow file", _ROWS),
    (rb"\xd0\xcf\x11\xe0", "a spreadsheet", _ROWS),
    (rb"PK\x03\x04.*(\[Content_Types\]|xl/|docProps/|opendocument)", "a spreadsheet", _ROWS),
    (rb"PK\x03\x04", "a zip archive", _UNPACK),
    (rb"\x1f\x8b", "compressed with gzip", _UNPACK),
    (rb"BZh\d|\xfd7zXZ|\x28\xb5\x2f\xfd", "compressed", _UNPACK),
    (rb".{257}ustar", "a tar archive", _UNPACK),
    (rb"\x80[\x02-\x05]", "a pickle", _ROWS),
    (rb"\xff\xfe|\xfe\xff|[^\0]\0[^\0]\0|\0[^\0]\0", "UTF-16 text", "save it as UTF-8"),
    (rb"(?i)\s*<(!doctype html|html)", "a web page", "its URL may need a login"),
    (rb'\s*\{\s*"(custom_id|method|url|body)"\s*:\s*\{\s*"\d+"', "a table of columns", _RECORDS),
    (rb'\s*\{\s*"(\d+|columns|schema)"\s*:\s*[\[{]', "a table in one JSON object", _RECORDS),
    (rb"\s*\[\s*\[", "a table without the names of its columns", _RECORDS),
    (rb"(?!(.*[\r\n])?\s*[\[{])[^\0]+\Z", "CSV, TSV or other text that is not JSON", _ROWS),
)


def other_form(path: Path) -> str | None:
    """The end of a sentence about the file; None if it is of no known form."""
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES).removeprefix(b"\xef\xbb\xbf")
    for beginning, form, remedy in _FORMS:
        if head.strip() and re.match(beginning, head, re.DOTALL):
            return f"is {form}; {remedy}"
    return None
