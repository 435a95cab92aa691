"""Tools with all that the APIs let them leave out, for a template that raises without it."""

from typing import Any

_MAX_DEPTH = 16  # Templates that walk a schema at all stop well before.


def in_full(tool: dict[str, Any]) -> dict[str, Any]:
    function = tool["function"]
    parameters = {"type": "object", "properties": {}, "required": []}
    parameters |= function.get("parameters") or {}
    own = {"description": function.get("description") or "", "parameters": _schema(parameters, 0)}
    return tool | {"function": function | own}


def _schema(schema: Any, depth: int) -> Any:
    """Hermes' templates recur for ever on a list of types."""
    if not isinstance(schema, dict) or depth > _MAX_DEPTH:
        return schema
    schema = dict(schema)
    if isinstance(schema.get("type"), list):
        names = schema.pop("type")
        schema.setdefault("anyOf", [{"type": name} for name in names])
    if depth:  # Command R's templates read these.
        schema.setdefault("description", "")
        if schema.get("type") == "object":
            schema.setdefault("additionalProperties", {})
    if isinstance(properties := schema.get("properties"), dict):
        schema["properties"] = {name: _schema(own, depth + 1) for name, own in properties.items()}
    for key in schema.keys() & {"items", "additionalProperties"}:
        schema[key] = _schema(schema[key], depth + 1)
    return schema
