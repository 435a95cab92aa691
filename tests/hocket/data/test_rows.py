"""What the stage makes of each row, beside what `Engine` makes of the same request."""

import datetime
import json
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from typing import Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pydantic
import pytest
import ray.data
from ray.data._internal.execution.interfaces.task_context import TaskContext
from ray.data.checkpoint import CheckpointConfig

from hocket import EngineError, FatalRequestError, InvalidRequestError, SamplingParams
from hocket.data import build_processor
from hocket.data.seeds import row_seeds
from hocket.data.tasks import Generate
from tests.support.checkpoints import edited
from tests.support.engines import greedy, running
from tests.support.stages import GREEDY, local_stage, rows_of

HI = [{"role": "user", "content": "hi"}]
COLOUR = {"enum": ["red", "green"]}


def schema_of(name):
    return {
        "type": "object",
        "properties": {name: COLOUR},
        "required": [name],
        "additionalProperties": False,
    }


@pytest.fixture(scope="module")
async def engine(llama):
    async with running(llama) as engine:
        yield engine


@pytest.fixture(scope="module")
def stage(llama):
    with local_stage(llama, sampling_params=GREEDY | {"max_tokens": 3}) as stage:
        yield stage


async def test_columns_are_the_request_and_override_the_defaults(stage, engine):
    rows = [
        {"prompt": "one", "messages": None, "sampling_params": None},
        {"prompt": "two", "messages": None, "sampling_params": {"max_tokens": 6.0}},
        {"prompt": None, "messages": HI, "sampling_params": {"temperature": 1, "seed": 4}},
    ]
    params = [greedy(3), greedy(6), greedy(3, temperature=1, seed=4)]
    expected = await engine.complete(["one", "two", HI], params)
    for row, result in zip(rows_of(stage, rows), expected, strict=True):
        assert (row["generated_text"], row["error"]) == (result.text, None)
        assert row["finish_reason"] == "length"
        assert row["num_input_tokens"] == len(result.prompt_token_ids)
        assert row["num_generated_tokens"] == len(result.token_ids)


def test_a_row_has_the_seed_of_its_place_or_with_checkpoints_of_its_id(monkeypatch, tmp_path):
    def seeds(task, *batches, seed=7):
        with TaskContext.current(TaskContext(task, "stage")):
            return [each for ids in batches for each in row_seeds(seed, pa.table({"id": ids}))]

    first = seeds(0, [1, 1], [1])
    assert seeds(0, [1, 1], [1]) == first
    assert len({*first, *seeds(1, [1, 1], [1]), *seeds(0, [1], seed=8)}) == 7

    checkpoints = CheckpointConfig("id", str(tmp_path))
    monkeypatch.setattr(ray.data.DataContext.get_current(), "checkpoint_config", checkpoints)
    assert seeds(0, [3]) == seeds(5, [1, 2, 3])[2:] != seeds(0, [1])


def test_the_engine_ends_with_its_actor_though_an_error_holds_the_stage(llama):
    from ray.data._internal.execution.operators.actor_pool_map_operator import _MapWorker
    from ray.data._internal.planner.plan_udf_map_op import _MapActorContext

    ray.data._map_actor_context = _MapActorContext()
    with local_stage(llama) as stage:
        _MapWorker.__ray_shutdown__(None)
        with pytest.raises(EngineError, match="closed"):
            rows_of(stage, [{"prompt": "a"}])


async def test_a_csv_file_holds_requests_as_json_and_can_hold_the_results(stage, engine, tmp_path):
    row = {
        "messages": json.dumps(HI),
        "sampling_params": '{"max_tokens": "5", "n": 2}',
        "tools": "",
    }
    table = stage(pa.Table.from_pylist([row]))
    (expected,) = await engine.complete([HI], greedy(5))
    assert table["generated_text"].to_pylist() == [expected.text]
    pyarrow.csv.write_csv(table, tmp_path / "out.csv")


async def test_values_of_numpy_pandas_and_arrow_mean_what_python_s_do(llama, engine):
    messages = [HI, np.array(HI), tuple(HI), pd.Series(HI), pa.scalar(HI), json.dumps(HI)]
    eights = [8.0, "8", np.int32(8), np.float32(8), Decimal(8), pa.scalar(8)]
    nothings = [None, float("nan"), np.float32("nan"), pd.NA, pd.NaT, ""]

    def preprocess(row):
        index = row["index"]
        params = GREEDY | {"max_tokens": eights[index], "top_k": nothings[index]}
        return {"messages": messages[index], "sampling_params": params, "tools": nothings[index]}

    (expected,) = await engine.complete([HI], greedy(8))
    with local_stage(llama, preprocess) as stage:
        table = stage(pa.table({"index": range(6)}))
    assert table["error"].to_pylist() == [None] * 6
    assert table["generated_text"].to_pylist() == [expected.text] * 6


async def test_a_map_column_is_a_logit_bias(stage, engine):
    kind = pa.struct({"logit_bias": pa.map_(pa.int64(), pa.float64())})
    params = pa.array([{"logit_bias": [(70, 100)]}], kind)
    table = stage(pa.table({"prompt": [[5, 6]], "sampling_params": params}))
    (expected,) = await engine.complete([[5, 6]], greedy(3, logit_bias={70: 100}))
    assert table["generated_text"].to_pylist() == [expected.text]


async def test_vllms_fields_and_chat_options_come_from_cells(llama, engine):
    begun = [*HI, {"role": "assistant", "content": "ab"}]
    cells = {
        "allowed_token_ids": [0.0, 66, 67],
        "bad_words": ["aa"],
        "skip_special_tokens": "false",
    }
    choice = {"structured_outputs": {"choice": ["x y"]}, "ignore_eos": False}
    rows = [
        {"sampling_params": json.dumps(cells), "continue_final_message": "true", "documents": "7"},
        {"sampling_params": '{"truncate_prompt_tokens": "4"}', "continue_final_message": ""},
        {"sampling_params": json.dumps(choice)},
    ]
    asked = greedy(9, allowed_token_ids=[0, 66, 67], bad_words=["aa"], skip_special_tokens=False)
    expected = await engine.complete([begun], asked, continue_final_message=True)
    expected += await engine.complete([begun], greedy(9, truncate_prompt_tokens=4))
    with local_stage(llama, sampling_params=GREEDY | {"max_tokens": 9}) as stage:
        *found, chosen = rows_of(stage, [row | {"messages": begun} for row in rows])
    assert [(row["generated_text"], row["num_input_tokens"]) for row in found] == [
        (result.text, result.usage.prompt_tokens) for result in expected
    ]
    assert chosen["generated_text"] == "x y"


def test_schemas_in_a_struct_column_do_not_take_each_other_s_keys(stage):
    params = {"max_tokens": 200, "ignore_eos": False}
    rows = [
        {"prompt": "a", "sampling_params": params | {"json_schema": schema_of("hat")}},
        {"prompt": "b", "sampling_params": params | {"json_schema": schema_of("coat")}},
        {"prompt": "c", "sampling_params": params | {"guided_decoding": {"regex": "x{3}"}}},
    ]
    hat, coat, regex = (row["generated_text"] for row in rows_of(stage, rows))
    assert (list(json.loads(hat)), list(json.loads(coat)), regex) == (["hat"], ["coat"], "xxx")


def test_a_schema_from_preprocess_may_be_a_class_or_demand_null(llama):
    class Hat(pydantic.BaseModel):
        hat: Literal["red", "green"]

    def preprocess(row):
        schema = [Hat, {"const": None}][row["index"]]
        params = SamplingParams(json_schema=schema, max_tokens=200, temperature=0)
        return {"prompt": "a", "sampling_params": params}

    with local_stage(llama, preprocess, sampling_params={"regex": "x"}) as stage:
        hat, null = stage(pa.table({"index": [0, 1]}))["generated_text"].to_pylist()
    assert Hat.model_validate_json(hat) and json.loads(null) is None


async def test_choices_holds_every_choice_with_its_logprobs(stage, engine):
    params = {"n": 3, "temperature": 1, "seed": 1, "logprobs": 0}
    (row,) = rows_of(stage, [{"prompt": "a", "sampling_params": params}])
    (expected,) = await engine.complete(["a"], greedy(3, **params))
    choices = json.loads(row["choices"])
    assert [each["token_ids"] for each in choices] == [each.token_ids for each in expected.choices]
    assert [len(each["logprobs"]) for each in choices] == [3, 3, 3]
    assert (row["generated_text"], row["num_generated_tokens"]) == (expected.text, 9)


def test_a_forced_tool_call_is_in_openai_s_shape(llama, tmp_path):
    call = '{"name": "{{ c.function.name }}", "parameters": {{ c.function.arguments | tojson }}}'
    model = edited(llama, tmp_path)
    (tmp_path / "chat_template.jinja").write_text(
        "{% for t in tools or [] %}[tool {{ t.function.name }}]{% endfor %}"
        "{% for m in messages %}[{{ m.role }}]{{ m.content }}"
        "{% for c in m.tool_calls or [] %}" + call + "{% endfor %}{% endfor %}[assistant]"
    )
    tools = [
        {"type": "function", "function": {"name": name, "parameters": schema_of(name)}}
        for name in ("hat", "coat")
    ]
    choice = {"type": "function", "function": {"name": "coat"}}
    with local_stage(model, sampling_params={"max_tokens": 200, "temperature": 0}) as stage:
        request = {"messages": HI, "tools": tools, "tool_choice": choice}
        (row,) = rows_of(stage, [request])
        for flag in "TRUE", "", 1.0, False:
            (flagged,) = rows_of(stage, [request | {"parallel_tool_calls": flag}])
            assert flagged["error"] is None
    (made,) = json.loads(row["tool_calls"])
    assert made["function"]["name"] == "coat"
    assert list(json.loads(made["function"]["arguments"])) == ["coat"]


async def test_embeddings_are_the_engine_s(llama, engine):
    cut = {"truncate_prompt_tokens": 4}
    with local_stage(llama, task_type="embed", pooling_params=cut) as stage:
        table = stage(pa.table({"prompt": ["one more text", None, "two"]}))
        failed = stage(pa.table({"prompt": pa.array([None], pa.string())}))
    first, missing, second = table["embeddings"].to_pylist()
    expected = await engine.embed(["one more text", "two"], **cut)
    np.testing.assert_allclose([first, second], expected, atol=1e-5)
    assert (missing, table["error"].to_pylist()) == (None, [None, "prompt: is required", None])
    assert failed.schema == table.schema


async def test_a_bad_row_gets_its_error_and_costs_no_other(llama, engine):
    endless = {}
    endless["not"] = endless
    bad = [
        ("prompt or messages: is required", {"prompt": float("nan")}),
        ("prompt: expected a text", {"prompt": 7}),
        ("prompt", {"prompt": "long" * 1000}),
        ("prompt", {"prompt": [1 << 40]}),
        ("prompt", {"prompt": object()}),
        ("prompt: not valid Unicode", {"prompt": "\ud800"}),
        ("only one", {"prompt": "a", "messages": HI}),
        ("messages: a text here must be JSON", {"messages": "hello"}),
        ("messages: expected a list", {"messages": [5, 6]}),
        ("messages", {"messages": [{"role": "king"}]}),
        ("tools", {"messages": HI, "tools": [1]}),
        ("tools: needs a conversation", {"prompt": "a", "tools": [_tool()]}),
        ("max_tokens", {"prompt": "a", "sampling_params": {"max_tokens": 8.5}}),
        ("'maxtokens' is not supported", {"prompt": "a", "sampling_params": {"maxtokens": 8}}),
        ("sampling_params: expected a dict", {"prompt": "a", "sampling_params": 8}),
        ("belongs in 'sampling_params'", {"prompt": "a", "max_tokens": 8}),
        ("json_schema", {"prompt": "a", "sampling_params": {"json_schema": {"type": "wish"}}}),
        ("json_schema", {"prompt": "a", "sampling_params": {"json_schema": {"const": object()}}}),
        ("nested too deeply", {"prompt": "a", "sampling_params": {"json_schema": endless}}),
        ("preprocess: must return a dict", "a"),
        ("preprocess: KeyError: '\\ud800'", KeyError("\ud800")),
        ("preprocess: OSError: \\ud800", OSError("\ud800")),
    ]

    def preprocess(row):
        request = {"prompt": "good"} if row["index"] % 2 else bad[row["index"] // 2][1]
        if isinstance(request, Exception):
            raise request
        return request

    with local_stage(llama, preprocess, sampling_params=greedy(3)) as stage:
        rows = stage(pa.table({"index": range(2 * len(bad))})).to_pylist()
    (good,) = await engine.complete(["good"], greedy(3))
    assert {(row["generated_text"], row["error"]) for row in rows[1::2]} == {(good.text, None)}
    for row, (message, _) in zip(rows[::2], bad, strict=True):
        assert message in row["error"] and row["generated_text"] is None


def _tool():
    return {"type": "function", "function": {"name": "f"}}


def test_a_value_that_python_cannot_hold_fails_only_its_row(stage):
    prompts = pa.array([b"a", b"\xff", b"c"]).view(pa.string())
    first, second, third = stage(pa.table({"prompt": prompts}))["error"].to_pylist()
    assert first is third is None and "UnicodeDecodeError" in second


def test_own_columns_are_untouched_and_added_ones_have_one_type(llama):
    own = pa.table(
        {
            "prompt": ["a", None],
            "count": pa.array([None, (1 << 62) + 1], pa.int64()),
            "small": pa.array([1, None], pa.uint8()),
            "at": pa.array([1_000_000_001, None], pa.timestamp("ns", "Europe/Oslo")),
            "day": [datetime.date(2020, 1, 2), None],
            "price": [Decimal("1.10"), None],
            "blob": [b"\xff\x00", None],
            "nested": [{"list": [1, None], "text": None}, None],
            "kind": pa.array(["x", "y"]).dictionary_encode(),
        }
    )
    with local_stage(
        llama,
        lambda row: {**row, "sampling_params": {"max_tokens": 2}},
        lambda row: {**row, "length": len(row["generated_text"])},
        postprocess_schema={"length": pa.int16()},
    ) as stage:
        failed, passed, both = (stage(part) for part in (own.slice(1), own.slice(0, 1), own))
    assert both.select(own.column_names).equals(own)
    assert failed.schema == passed.schema == both.schema
    assert both.schema.field("length").type == pa.int16()
    assert "sampling_params" not in both.column_names


def test_postprocess_fails_only_its_row_and_keeps_the_types_that_it_has_seen(llama):
    scores = [1.5, "high", ZeroDivisionError("none"), 2]

    def postprocess(row):
        if isinstance(score := scores[row["index"]], Exception):
            raise score
        return {"score": score, "asked": row["question"], "whole": score if score != 2 else 2.0}

    def preprocess(row):
        return {"prompt": "a", "question": f"q{row['index']}"}

    types = {"whole": pa.int8()}
    with local_stage(llama, preprocess, postprocess, postprocess_schema=types) as stage:
        table = stage(pa.table({"index": range(4)}))
        failed = stage(pa.table({"index": [2]}))
    assert table["score"].to_pylist() == [1.5, None, None, 2]
    assert table["asked"].to_pylist() == ["q0", "q1", None, "q3"]
    assert table["whole"].to_pylist() == [None, None, None, 2]
    cut, text, raised, none = table["error"].to_pylist()
    assert "'whole' must be of type int8" in cut and "must be of type" in text
    assert (raised, none) == ("postprocess: ZeroDivisionError: none", None)
    assert table["generated_text"].null_count == 0
    assert failed.schema == table.schema


def test_a_clash_of_names_is_refused_and_a_prefix_avoids_it(stage, llama):
    table = pa.table({"prompt": ["a"], "error": ["mine"]})
    with pytest.raises(ValueError, match=r"has a column 'error'.*prefix"):
        stage(table)
    with pytest.raises(ValueError, match=r"needs a column 'prompt' or 'messages'.*\['text'\]"):
        stage(pa.table({"text": ["a"]}))
    with local_stage(
        llama, None, lambda row: {"prompt": row["prompt"][:1]}, prefix="a_", sampling_params=GREEDY
    ) as other:
        (row,) = other(table).to_pylist()
        with pytest.raises(ValueError, match="changes the dataset's own column 'prompt'"):
            other(pa.table({"prompt": ["ab"]}))
    assert (row["error"], row["a_error"], row["a_finish_reason"]) == ("mine", None, "length")


def test_only_a_row_s_own_failure_is_recorded(stage, monkeypatch):
    real = Generate.run
    passing = [EngineError("its replica died")]

    async def run(task, engine, request):
        if request.prompt == "fatal":
            raise FatalRequestError("it kills replicas")
        if request.prompt == "down":
            raise EngineError("no replica starts")
        if passing:
            raise passing.pop()
        return await real(task, engine, request)

    monkeypatch.setattr(Generate, "run", run)
    errors = stage(pa.table({"prompt": ["a", "fatal"]}))["error"]
    assert errors.to_pylist() == [None, "it kills replicas"]
    for _ in range(3):  # None of them may keep a place.
        with pytest.raises(EngineError, match="no replica starts"):
            stage(pa.table({"prompt": ["a", "down"] * 20}))
    assert stage(pa.table({"prompt": ["a"] * 20}))["error"].null_count == 20


def test_later_batches_fill_the_engine_while_one_waits_for_a_long_reply(stage):
    def batch(lengths):
        params = [{"max_tokens": length} for length in lengths]
        return pa.table({"prompt": ["a"] * len(lengths), "sampling_params": params})

    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(stage, batch([500, 1]))
        for _ in range(3):
            stage(batch([1] * 12))
        assert not slow.done()
    assert slow.result()["num_generated_tokens"].to_pylist() == [500, 1]


def test_defaults_that_no_row_could_run_with_fail_the_start(llama):
    defaults = {"json_schema": {"type": "wish"}}
    with (
        pytest.raises(InvalidRequestError, match="json_schema"),
        local_stage(llama, sampling_params=defaults),
    ):
        pass


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("concurrency", {"concurrency": 0}),
        ("concurrency", {"concurrency": (2, 1)}),
        ("batch_size", {"batch_size": 1.5}),
        ("task_type", {"task_type": "dream"}),
        ("task_type", {"task_type": "embed", "sampling_params": {"n": 2}}),
        ("'heat' is not supported", {"sampling_params": {"heat": 2}}),
        ("preprocess", {"preprocess": "text"}),
        ("shards", {"config": {"model": "m", "shards": 2}}),
        ("auto", {"config": {"model": "m", "replicas": "auto"}, "concurrency": 2}),
    ],
)
def test_bad_arguments_are_refused_at_once(message, options):
    with pytest.raises((TypeError, ValueError), match=message):
        build_processor(**{"config": {"model": "m"}} | options)


def test_an_empty_cell_beside_the_other_input_is_left_out(stage):
    rows = [{"prompt": "", "messages": json.dumps(HI)}, {"prompt": "a", "messages": ""}]
    assert [row["error"] for row in rows_of(stage, rows)] == [None, None]
