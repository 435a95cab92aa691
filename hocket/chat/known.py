"""The formats that have a name, and vLLM's names for them.

A template that shows its own format needs none of these: they serve where a user names one, and
where a model writes more than its template shows.
"""

# ruff: noqa: RUF001 (DeepSeek's tokens have a full-width bar)

from dataclasses import replace

from hocket.chat.formats import (
    CallFormat,
    JsonArguments,
    JsonCall,
    Literals,
    Tags,
    ThoughtFormat,
    is_bare,
)
from hocket.chat.phrases import NAME, TAG, is_tagged

_JSON = JsonArguments()
_OBJECT = JsonCall()


def _array(opener: str, closer: str = "", body: JsonCall = _OBJECT) -> CallFormat:
    return CallFormat(opener + "[", body, separator=", ", closer="]" + closer)


def _python(opener: str = "", closer: str = "") -> CallFormat:
    return CallFormat(f"{opener}[{NAME}", Literals(), separator=f", {NAME}", closer="]" + closer)


def _section(begin: str, call: str, body: JsonArguments | Tags, end: str, last: str) -> CallFormat:
    return CallFormat(begin + call, body, end, call, last)


def _invokes(section: str, prefix: str = "", typed: bool = False) -> CallFormat:
    opener = f'\n<{prefix}parameter name="{{key}}"'
    closer = f"</{prefix}parameter>"
    tags = Tags(opener + ">", closer)
    if typed:
        tags = Tags(opener + ' string="true">', closer, opener + ' string="false">')
    call = f'\n<{prefix}invoke name="{NAME}">'
    return _section(f"<{section}>", call, tags, f"\n</{prefix}invoke>", f"\n</{section}>")


def _functions(tag: str, pad: str) -> CallFormat:
    tags = Tags(f"\n<parameter={{key}}>{pad}", f"{pad}</parameter>")
    opener = f"<{tag}>\n<function={NAME}>"
    return without_wrapper(CallFormat(opener, tags, f"\n</function>\n</{tag}>", "\n" + opener))


def _glm(pad: str) -> CallFormat:
    tags = Tags(f"{pad}<arg_key>{{key}}</arg_key>{pad}<arg_value>", "</arg_value>")
    return CallFormat(f"<tool_call>{NAME}", tags, f"{pad}</tool_call>")


def _gemma(opener: str, closer: str, quote: str, turn_end: str) -> CallFormat:
    body = Literals("{", "}", ":", ",", quote)
    return CallFormat(f"{opener}call:{NAME}", body, closer, turn_ends=(turn_end,))


def _deepseek(head: str, end: str) -> CallFormat:
    call = "<｜tool▁call▁begin｜>" + head
    last = "<｜tool▁calls▁end｜>"
    return _section("<｜tool▁calls▁begin｜>", call, _JSON, end + "<｜tool▁call▁end｜>", last)


def without_wrapper(calls: CallFormat) -> CallFormat:
    """Qwen3-Coder often begins at `<function=`, and leaves out the tag around it."""
    wrapper = TAG.match(calls.opener)
    rest = calls.opener[wrapper.end() :].lstrip() if wrapper else ""
    return calls.also_after(rest) if rest.startswith("<") else calls


def with_llamas_tags(calls: CallFormat) -> CallFormat:
    """Llama may begin a call with a token that its templates leave out, or the other way round."""
    start, end = "<|python_start|>", "<|python_end|>"
    if calls.opener == start + end:  # Llama 4's template puts them around the text before calls.
        return calls.also_after("", start, end)
    if is_tagged(calls.opener) or not is_bare(calls.opener):
        return calls
    openers = (tag + calls.opener for tag in ("<|python_tag|>", start))
    return replace(calls.also_after(*openers), turn_ends=("<|eom_id|>", "<|eom|>", end))


HERMES = CallFormat("<tool_call>\n", _OBJECT, "\n</tool_call>", "\n<tool_call>\n")
LLAMA = with_llamas_tags(
    CallFormat("", JsonCall('{"name": "{name}", "parameters": {arguments}}'), separator="; ")
)
PYTHONIC = with_llamas_tags(_python())
GRANITE = _array("<|tool_call|>").also_after("<tool_call>[", "[")
LFM2 = _python("<|tool_call_start|>", "<|tool_call_end|>")
KIMI = _section(
    "<|tool_calls_section_begin|>",
    "<|tool_call_begin|>functions.{name}:{index}<|tool_call_argument_begin|>",
    _JSON,
    "<|tool_call_end|>",
    "<|tool_calls_section_end|>",
)
MISTRAL = CallFormat("[TOOL_CALLS]{name}[ARGS]", _JSON).also_after(
    "[TOOL_CALLS]{name}[CALL_ID]{id}[ARGS]", "[TOOL_CALLS]{name}"
)
_HARMONY_BREAK = "<|end|><|start|>assistant"
_HARMONY_CALL = "<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>"
HARMONY = CallFormat(
    _HARMONY_CALL,
    _JSON,
    separator=_HARMONY_BREAK + _HARMONY_CALL,
    other_openers=tuple(
        f"{address}{kind}<|message|>"
        for address in ("<|channel|>{id} to=functions.{name}", "to=functions.{name}<|channel|>{id}")
        for kind in ("", " {id}", " <|constrain|>{id}")
    ),
    turn_ends=("<|call|>",),
)
_COHERE = _array(
    "<|START_ACTION|>",
    "<|END_ACTION|>",
    JsonCall('{"tool_call_id": "{index}", "tool_name": "{name}", "parameters": {arguments}}'),
)
_FUNCTOOLS = _array("functools")
_QWEN_XML = _functions("tool_call", "\n")

# None stands for whatever the template shows.
TOOL_CALL_PARSERS: dict[str, CallFormat | None] = {
    "apertus": CallFormat(
        '<|tools_prefix|>[{"{name}": ', _JSON, "}", ', {"{name}": ', "]<|tools_suffix|>"
    ),
    "cohere_command3": _COHERE,
    "cohere_command4": _COHERE,
    "deepseek_v3": _deepseek("function<｜tool▁sep｜>{name}\n```json\n", "\n```"),
    "deepseek_v31": _deepseek("{name}<｜tool▁sep｜>", ""),
    "deepseek_v32": _invokes("｜DSML｜function_calls", "｜DSML｜", typed=True),
    "deepseek_v4": _invokes("｜DSML｜tool_calls", "｜DSML｜", typed=True),
    "deepseek_v41": _invokes("｜DSML｜ calls", "｜DSML｜ ", typed=True),
    "dots": _invokes("dots_function_call"),
    "ernie45": HERMES,
    "functiongemma": _gemma(
        "<start_function_call>", "<end_function_call>", "<escape>", "<start_function_response>"
    ),
    "gemma4": _gemma("<|tool_call>", "<tool_call|>", '<|"|>', "<|tool_response>"),
    "gigachat3": CallFormat("<|function_call|>", _OBJECT).also_after("function call<|role_sep|>"),
    "glm45": _glm("\n"),
    "glm47": _glm(""),
    "granite": GRANITE,
    "granite-20b-fc": CallFormat("<function_call> ", _OBJECT),
    "granite4": HERMES,
    "hermes": HERMES,
    "hunyuan_a13b": _array("<tool_calls>", "</tool_calls>"),
    "internlm": CallFormat("<|action_start|><|plugin|>\n", LLAMA.body, "<|action_end|>"),
    "jamba": _array("<tool_calls>", "</tool_calls>"),
    "kimi_k2": KIMI,
    "lfm2": LFM2,
    "llama3_json": LLAMA,
    "llama4_json": LLAMA,
    "llama4_pythonic": PYTHONIC,
    "longcat": CallFormat("<longcat_tool_call>\n", _OBJECT, "\n</longcat_tool_call>"),
    "minimax_m2": _invokes("minimax:tool_call"),
    "mistral": MISTRAL,
    "olmo3": CallFormat("<function_calls>{name}", Literals(), "", "\n{name}", "</function_calls>"),
    "openai": HARMONY,
    "phi4_mini_json": _FUNCTOOLS,
    "pythonic": PYTHONIC,
    "qwen3_coder": _QWEN_XML,
    "qwen3_xml": _QWEN_XML,
    "seed_oss": _functions("seed:tool_call", ""),
    "step3p5": _QWEN_XML,
    "xlam": _array("").also_after("[TOOL_CALLS][", "<tool_call>["),
    **dict.fromkeys(("hf", "hy_v3", "hy_v4", "inkling", "k2_horizon", "kimi_k3", "ling3", "mimo")),
    **dict.fromkeys(("minicpm5", "minimax_m3", "muse_glimmer", "plamo3", "poolside_v1")),
    **dict.fromkeys(("qwen3_json", "step3")),
}

# The words by which a prompt asks for a format.
ANNOUNCED = (
    (r"<\|tool_call\|> followed by a JSON list", GRANITE),
    (r'<tool_call>\s*\{"name":', HERMES),
    (r"<function=\w+>\s*\{", CallFormat("<function={name}>", _JSON, "</function>")),
    (r"\bfunctools\[", _FUNCTOOLS),
    (r"\[\w+\(\w+=", PYTHONIC),
)
# Markers that a template or its tokenizer has for one format alone.
MARKED = (
    ("<|tool_call_argument_begin|>", KIMI),
    ("<|tool_list_start|>", LFM2),
    ("<|tool_call_start|>", LFM2),
)

NO_THOUGHTS = ThoughtFormat()
THINK = ThoughtFormat("<think>", "</think>", "\n\n")
CHANNELS = ThoughtFormat(
    "<|channel|>analysis<|message|>",
    _HARMONY_BREAK,
    answer_opener="<|channel|>final<|message|>",
    has_channels=True,
    other_headers=("<|channel|>{id}<|message|>", "<|channel|>{id} <|constrain|>{id}<|message|>"),
)
_COHERE_THINKING = ThoughtFormat("<|START_THINKING|>", "<|END_THINKING|>")


def _answering(thoughts: ThoughtFormat, opener: str, closer: str) -> ThoughtFormat:
    return replace(thoughts, answer_opener=opener, answer_closer=closer)


_NAMED_THOUGHTS = {
    "openai_gptoss": CHANNELS,
    "cohere_command3": _answering(_COHERE_THINKING, "<|START_RESPONSE|>", "<|END_RESPONSE|>"),
    "cohere_command4": _answering(_COHERE_THINKING, "<|START_TEXT|>", "<|END_TEXT|>"),
    "gemma4": ThoughtFormat("<|channel>thought", "<channel|>"),
    "seed_oss": ThoughtFormat("<seed:think>", "</seed:think>"),
    "minimax_m3": ThoughtFormat("<mm:think>", "</mm:think>"),
    "mistral": ThoughtFormat("[THINK]", "[/THINK]"),
    "granite": ThoughtFormat("Here is my thought process:", "Here is my response:"),
    "ernie45": _answering(THINK, "<response>", "</response>"),
    "hunyuan_a13b": _answering(THINK, "<answer>", "</answer>"),
}
# Looked for in a template's text, in this order.
THOUGHT_FORMATS = (
    *_NAMED_THOUGHTS.values(),
    ThoughtFormat("<|inner_prefix|>", "<|inner_suffix|>", ends_at_call=True),
    ThoughtFormat(
        "Here are my reasoning steps:",
        "[BEGIN FINAL RESPONSE]",
        answer_closer="[END FINAL RESPONSE]",
        ends_at_call=True,
    ),
    ThoughtFormat("◁think▷", "◁/think▷"),
    THINK,
)
REASONING_PARSERS: dict[str, ThoughtFormat | None] = {
    **_NAMED_THOUGHTS,
    **dict.fromkeys(("deepseek_r1", "deepseek_v3", "deepseek_v4", "deepseek_v41"), THINK),
    **dict.fromkeys(("glm45", "glm47", "holo2", "kimi_k2", "mimo", "minimax_m2"), THINK),
    **dict.fromkeys(("minimax_m2_append_think", "nemotron_v3", "olmo3", "qwen3"), THINK),
    **dict.fromkeys(("step3", "step3p5"), THINK),
    **dict.fromkeys(("granite_thinking_parser", "hf", "hy_v3", "hy_v4", "inkling", "k2_horizon")),
    **dict.fromkeys(("kimi_k3", "ling3", "minicpmv", "muse_glimmer", "plamo3", "poolside_v1")),
}


def check_parser_names(tool_call_parser: str | None, reasoning_parser: str | None) -> None:
    for setting, name, known in (
        ("tool_call_parser", tool_call_parser, TOOL_CALL_PARSERS),
        ("reasoning_parser", reasoning_parser, REASONING_PARSERS),
    ):
        if name is not None and name not in known:
            raise ValueError(
                f"{setting}: {name!r} is unknown; leave it out to take the chat template's "
                f"format, or write one of {', '.join(sorted(known))}"
            )
