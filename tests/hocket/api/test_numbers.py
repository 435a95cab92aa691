"""Numbers and flags as tables hold them."""

import pytest
from msgspec import inspect

from hocket import SamplingParams
from hocket.api.cells import with_numbers

CHAT = {"messages": [{"role": "user", "content": "8"}]}


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ({"max_tokens": " 8.0 ", "top_p": "5e-1"}, {"max_tokens": 8, "top_p": 0.5}),
        ({"n": "", "seed": float("nan"), "echo": " "}, {"n": None, "seed": None, "echo": None}),
        ({"echo": "TRUE", "stream": "False"}, {"echo": True, "stream": False}),
        ({"echo": 1.0, "ignore_eos": "0.0"}, {"echo": True, "ignore_eos": False}),
        ({"logprobs": 1.0}, {"logprobs": 1}),
        (CHAT | {"logprobs": 1.0}, CHAT | {"logprobs": True}),
        ({"prompt": [1, 2.0], "input": [[3.0], [4]]}, {"prompt": [1, 2], "input": [[3], [4]]}),
        ({"max_output_tokens": 8.0}, {"max_output_tokens": 8}),
        ({"allowed_token_ids": [1.0]}, {"allowed_token_ids": [1]}),
        ({"stop_token_ids": [1.0, "2"]}, {"stop_token_ids": [1, 2]}),
        ({"logit_bias": {"5.0": "-1", "6": None}}, {"logit_bias": {"5": -1.0}}),
        (
            {"chat_template_kwargs": {"enable_thinking": "false", "thinking": None, "other": "1"}},
            {"chat_template_kwargs": {"enable_thinking": False, "other": "1"}},
        ),
    ],
)
def test_they_are_read_as_meant(given, meant):
    assert repr(with_numbers(given)) == repr(meant)


@pytest.mark.parametrize(
    "body",
    [
        {"prompt": ["1", "2"], "input": "3", "stop": "4", "cache_salt": "5"},
        {"max_tokens": 2.5, "n": True, "top_k": "1,000", "temperature": "0,7", "top_p": "n/a"},
        {"echo": 2, "stream": "maybe", "logprobs": False, "prompt": [1.5], "logit_bias": "x"},
        {"seed": 1.152921505e18},  # pandas has rounded it.
    ],
)
def test_texts_and_doubtful_values_stay_as_they_are(body):
    assert repr(with_numbers(body)) == repr(body)


def test_every_number_and_flag_among_the_params_is_known():
    for field in inspect.type_info(SamplingParams).fields:
        kind = getattr(field.type, "types", [None])[0]
        if isinstance(kind, inspect.IntType | inspect.FloatType | inspect.BoolType):
            assert with_numbers({field.name: "1"}) == {field.name: 1}
