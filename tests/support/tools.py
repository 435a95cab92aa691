"""Tools, and chat templates that know them."""

_TURNS = (
    "{% for t in tools or [] %}[tool {{ t.function.name }}]{% endfor %}"
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}"
    "{% for c in m.tool_calls or [] %}CALL{% endfor %}{% endfor %}[assistant]"
)
_CALL = '{"name": "{{ c.function.name }}", "KEY": {{ c.function.arguments | tojson }}}'
TEMPLATES = {
    "qwen": _TURNS.replace("CALL", f"<tool_call>{_CALL.replace('KEY', 'arguments')}</tool_call>")
    + "{% if enable_thinking is false %}<think></think>{% endif %}",
    "llama": _TURNS.replace("CALL", _CALL.replace("KEY", "parameters")),
}
CITY = {
    "type": "object",
    "properties": {
        "city": {"enum": ["Oslo", "Lima"]},
        "days": {"type": "integer", "maximum": 9, "minimum": 1},
    },
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": CITY}}
TOOLS = [WEATHER, {"type": "function", "function": {"name": "time"}}]
