"""Labels each row of a table under a JSON schema, and writes the table with its labels as Parquet.

python scripts/label_table.py MODEL -i reviews.csv -o labelled --schema schema.json \\
    --prompt 'Is this review positive? {text}'

On a cluster that has Hocket's dependencies, put `ray job submit --working-dir . --` in front.
"""

import argparse
import json
import os
import re
import signal
import string
import sys
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.fs
import ray.data
from ray.data.checkpoint import CheckpointConfig
from ray.exceptions import RayError

sys.path.insert(0, str(Path(__file__).parents[1]))  # A job runs the code that it brought.

import hocket.data
from hocket.batch.faults import without_secrets
from hocket.cli.flags import add_engine_flags, engine_config
from hocket.data.csv_files import read_csv

READERS = {
    "parquet": ray.data.read_parquet,
    "csv": read_csv,
    "jsonl": ray.data.read_json,
    "json": ray.data.read_json,
}
TYPES = {
    "string": pa.string(),
    "integer": pa.int64(),
    "number": pa.float64(),
    "boolean": pa.bool_(),
}
KINDS = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("model", metavar="MODEL", help="hub id or folder")
    add("-i", "--input", required=True, help="a file, a folder or a URL that Ray Data can read")
    add("-o", "--output", required=True, help="a folder or a URL for the Parquet files")
    add("--schema", required=True, help="the JSON schema of an object, or its file")
    add("--prompt", required=True, help="the user's message, in which {name} is a column's value")
    add("--system", help="the system message")
    add("--format", choices=READERS, help="of the input; default: by its name, or else parquet")
    add("--prefix", default="", help="put before the name of each label's column")
    add("--stage-prefix", default="", help="the same for generated_text, error and their like")
    add("--id-column", help="of unique values; with it, running the job again resumes it")
    add("--max-tokens", type=int, default=256, help="of a reply; default: %(default)s")
    add("--temperature", type=float, default=0, help="default: %(default)s")
    add("--batch-size", type=int, help="rows that are written together")
    add_engine_flags(parser)
    parser.set_defaults(replicas="auto")
    return parser.parse_args()


def read_schema(given: str) -> dict[str, Any]:
    text = given if given.lstrip().startswith("{") else Path(given).read_text("utf-8-sig")
    try:
        schema = json.loads(text)
    except ValueError as error:
        raise ValueError(f"--schema is not JSON: {error}") from None
    if not (isinstance(schema, dict) and isinstance(schema.get("properties"), dict)):
        raise ValueError("--schema must describe an object, with properties")
    return {"type": "object", "additionalProperties": False} | schema


def column_type(rule: Any, definitions: dict[str, Any]) -> pa.DataType | None:
    """None for a property that is not one kind of scalar. Its column holds JSON."""
    kinds = json_types(rule, definitions) - {"null"}
    return TYPES.get(kinds.pop()) if len(kinds) == 1 else None


def json_types(rule: Any, definitions: dict[str, Any]) -> set[str]:
    """Pydantic writes an enum as a `$ref`, and an optional value as an `anyOf`."""
    if not isinstance(rule, dict):
        return {"any"}
    if named := rule.get("type"):
        return {named} if isinstance(named, str) else set(named)
    if "$ref" in rule:
        name = str(rule["$ref"]).rpartition("/")[2]
        others = {key: each for key, each in definitions.items() if key != name}
        return json_types(definitions.get(name), others)
    if choices := rule.get("anyOf") or rule.get("oneOf"):
        return {kind for choice in choices for kind in json_types(choice, definitions)}
    values = [rule["const"]] if "const" in rule else rule.get("enum", [])
    return {KINDS.get(type(value), "any") for value in values} or {"any"}


def prompt_columns(prompt: str) -> list[str]:
    return [name for _, name, _, _ in string.Formatter().parse(prompt) if name is not None]


def labeller(arguments: argparse.Namespace) -> hocket.data.Processor:
    schema = read_schema(arguments.schema)
    definitions = schema.get("$defs") or schema.get("definitions") or {}
    types = {name: column_type(rule, definitions) for name, rule in schema["properties"].items()}
    prefix = arguments.prefix
    stage_prefix = arguments.stage_prefix
    prompt = arguments.prompt
    columns = prompt_columns(prompt)
    system = [{"role": "system", "content": arguments.system}] if arguments.system else []

    def ask(row: dict[str, Any]) -> dict[str, Any]:
        for name in columns:
            if row[name] is None or row[name] == "":
                raise ValueError(f"{name!r} is empty")
        return {"messages": [*system, {"role": "user", "content": prompt.format_map(row)}]}

    def label(row: dict[str, Any]) -> dict[str, Any]:
        if row[f"{stage_prefix}finish_reason"] == "length":
            raise ValueError("--max-tokens cut the reply short")
        reply = json.loads(row[f"{stage_prefix}generated_text"])
        return {
            prefix + name: reply[name] if kind else json.dumps(reply[name], ensure_ascii=False)
            for name, kind in types.items()
            if name in reply
        }

    return hocket.data.build_processor(
        engine_config(arguments),
        ask,
        label,
        sampling_params={
            "json_schema": schema,
            "max_tokens": arguments.max_tokens,
            "temperature": arguments.temperature,
        },
        postprocess_schema={prefix + name: kind or pa.string() for name, kind in types.items()},
        prefix=stage_prefix,
        batch_size=arguments.batch_size,
    )


def located(path: str) -> str:
    """Workers have a working folder of their own."""
    return path.rstrip("/") if "://" in path else os.path.abspath(path)


def beside(output: str) -> str:
    """The folder of its checkpoints. A URL's query names the store, and stays last."""
    path, mark, query = output.partition("?") if "://" in output else (output, "", "")
    return f"{path.rstrip('/')}.checkpoints{mark}{query}"


def has_files(folder: str) -> bool:
    filesystem, path = pyarrow.fs.FileSystem.from_uri(folder)
    selector = pyarrow.fs.FileSelector(path, allow_not_found=True)
    return bool(filesystem.get_file_info(selector))


def check_output(output: str, checkpoints: str | None) -> None:
    if "runtime_resources" in Path(output).parts:
        raise ValueError(f"{output} would be lost when Ray deletes the job's working folder")
    if has_files(output) and not (checkpoints and has_files(checkpoints)):
        raise ValueError(f"{output} is not empty, and only a job with --id-column can resume")
    if checkpoints and has_files(checkpoints) and not has_files(output):
        raise ValueError(f"{checkpoints} records rows that {output} no longer has: remove it")


def read_table(arguments: argparse.Namespace) -> ray.data.Dataset:
    suffixes = [suffix[1:].lower() for suffix in Path(arguments.input).suffixes]
    named = next((suffix for suffix in reversed(suffixes) if suffix in READERS), "parquet")
    table = READERS[arguments.format or named](located(arguments.input))
    names = table.columns()
    if not names:
        raise ValueError(f"{arguments.input} has no rows")
    for name in *prompt_columns(arguments.prompt), arguments.id_column:
        if name is not None and name not in names:
            raise ValueError(f"the table has no column {name!r}; it has {names}")
    return table


def check_ids(table: ray.data.Dataset, column: str) -> None:
    """A resume skips every row whose id it has seen."""
    batches = table.select_columns([column]).iter_batches(batch_size=None, batch_format="pyarrow")
    ids = pa.concat_tables(batches, promote_options="permissive")[column]
    if ids.null_count:
        raise ValueError(f"--id-column: {ids.null_count} row(s) have no {column!r}")
    counts = ids.value_counts()
    for repeated in counts.filter(pc.greater(counts.field("counts"), 1)):
        value, count = repeated.as_py().values()
        raise ValueError(f"--id-column: {count} rows have the {column!r} {value!r}")


def report(output: str, error_column: str) -> None:
    if not has_files(output):
        raise ValueError("the table has no rows")
    rows = 0
    failed = 0
    example = None
    written = ray.data.read_parquet(output).select_columns([error_column])
    for batch in written.iter_batches(batch_size=None, batch_format="pyarrow"):
        errors = batch[error_column].drop_null()
        rows += len(batch)
        failed += len(errors)
        example = example or (errors[0].as_py() if len(errors) else None)
    print(f"{rows} rows: {rows - failed} labelled, {failed} with an error")
    if failed == rows:
        raise ValueError(
            f"no row was labelled; {example}; to try them again, choose another output"
        )


def run(arguments: argparse.Namespace) -> None:
    process = labeller(arguments)
    output = located(arguments.output)
    checkpoints = beside(output) if arguments.id_column else None
    check_output(output, checkpoints)
    with hocket.data.connected():
        table = read_table(arguments)
        if checkpoints:
            check_ids(table, arguments.id_column)
            table.context.checkpoint_config = CheckpointConfig(
                arguments.id_column, checkpoints, delete_checkpoint_on_success=False
            )
        process(table).write_parquet(output)
        report(output, f"{arguments.stage_prefix}error")


def cause_of(error: Exception) -> str:
    """Ray has logged the traceback. It adds lines about retries after the cause."""
    text = str(error).strip()
    raised = re.findall(r"^[\w.]+Error: .*", text, re.MULTILINE)
    cause = (raised or text.splitlines() or [repr(error)])[-1]
    return cause.replace("give build_processor a prefix", "give --prefix or --stage-prefix")


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # as `ray job stop` sends it
    try:
        run(parse_arguments())
    except (RayError, ValueError, OSError) as error:
        sys.exit(f"label_table: {without_secrets(cause_of(error))}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


if __name__ == "__main__":
    main()
