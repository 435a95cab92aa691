"""A checkpoint of sentence-transformers gives its vectors, however it was saved."""

import json
from pathlib import Path

import pytest

from hocket import InvalidRequestError
from tests.support import checkpoints
from tests.support.checkpoints import edited
from tests.support.engines import running

TEXTS = ["A Cat", "<s>begins with a BOS", " spaces around ", "Long enough for several steps. " * 3]
MODES = ["lasttoken", "max", "cls", "weightedmean", "mean_sqrt_len_tokens", "mean"]
BERT = "sentence_bert_config.json"
MODEL = "config_sentence_transformers.json"
POOLING = "1_Pooling/config.json"
PROMPTED = {"prompts": {"query": "Find: ", "other": None}, "default_prompt_name": "query"}
HIDDEN = {"method": "forward", "method_output_name": "last_hidden_state"}
AS_TEXT = {"modality_config": {"text": HIDDEN}}
STRETCHED = checkpoints.YARN | {"original_max_position_embeddings": 40}
PARTS = "{% for m in messages %}{{ m.role }}={{ m.content[0].text }}{% endfor %}{{ more }}"


def load(folder):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(folder, device="cpu", local_files_only=True)


@pytest.fixture(scope="module")
def saved(llama, tmp_path_factory):
    """A decoder with a chat template, as version 6 saves it. Its tokenizer adds an EOS."""
    source = edited(llama, tmp_path_factory.mktemp("source"), pad_token_id=checkpoints.EOS)
    backend = checkpoints.byte_level()
    backend.post_processor = checkpoints.WITH_EOS
    backend.save(f"{source}/tokenizer.json")
    change(source, {"tokenizer_config.json": {"pad_token": "</s>"}})
    folder = str(tmp_path_factory.mktemp("saved"))
    load(source).save(folder, create_model_card=False)
    return folder


def change(folder, changes):
    """A dict is merged into its file, less the keys that it sets to `...`."""
    for file, content in changes.items():
        path = Path(folder, file)
        if isinstance(content, dict):
            merged = json.loads(path.read_text()) | content
            content = {key: value for key, value in merged.items() if value is not ...}
        path.write_text(json.dumps(content))
    return folder


def modules(*kinds, package="sentence_transformers.models"):
    paths = ["", *(f"{index}_{kind}" for index, kind in enumerate(kinds) if index)]
    return [
        {"name": str(index), "path": paths[index], "type": f"{package}.{kind}"}
        for index, kind in enumerate(kinds)
    ]


OLD_LAYOUT = {
    "modules.json": modules("Transformer", "Pooling", "Normalize"),
    BERT: dict.fromkeys(["modality_config", "module_output_name", "transformer_task"], ...)
    | {"max_seq_length": 128, "do_lower_case": True},
    MODEL: {"model_type": ...},
    POOLING: {
        **dict.fromkeys(["pooling_mode", "embedding_dimension"], ...),
        "word_embedding_dimension": 72,
        "pooling_mode_lasttoken": True,
        "pooling_mode_cls_token": False,
        "pooling_mode_weightedmean_tokens": True,
    },
}
CASES = {
    "through the template": {},
    "a prompt as the system's": {
        MODEL: PROMPTED,
        POOLING: {"pooling_mode": "mean", "include_prompt": False},
    },
    "the template's arguments": {
        BERT: {"processing_kwargs": {"chat_template": {"add_generation_prompt": True}}}
    },
    "content in parts": {
        MODEL: PROMPTED,
        BERT: {
            "modality_config": {"text": HIDDEN, "message": HIDDEN | {"format": "structured"}},
            "processing_kwargs": {"chat_template": {"chat_template": PARTS, "more": "!"}},
        },
    },
    "every mode": {BERT: AS_TEXT, MODEL: PROMPTED, POOLING: {"pooling_mode": MODES}},
    "every mode without the prompt": {
        BERT: AS_TEXT,
        MODEL: PROMPTED,
        POOLING: {"pooling_mode": MODES, "include_prompt": False},
    },
    "the first token after the prompt, cut short": {
        BERT: AS_TEXT | {"processing_kwargs": {"text": {"add_special_tokens": False}}},
        MODEL: PROMPTED | {"truncate_dim": 20},
        POOLING: {"pooling_mode": "cls", "include_prompt": False},
    },
    "the tokenizer's arguments": {
        BERT: AS_TEXT | {"tokenizer_args": {"add_eos_token": False, "padding_side": "left"}}
    },
    "the old layout": OLD_LAYOUT,
}


@pytest.mark.parametrize("case", CASES)
async def test_the_vector_is_its_own(saved, tmp_path, case):
    folder = change(edited(saved, tmp_path), CASES[case])
    expected = load(folder).encode(TEXTS, normalize_embeddings=True).tolist()
    async with running(folder, max_num_batched_tokens=32) as engine:
        for _ in "cold", "warm":
            assert await engine.embed(TEXTS) == [pytest.approx(v, abs=2e-5) for v in expected]


@pytest.mark.parametrize(
    "changes",
    [
        {BERT: {"max_seq_length": 40}},
        {"tokenizer_config.json": {"model_max_length": 40}},
        {BERT: {"processing_kwargs": {"text": {"max_length": 40}}}},
        {"config.json": {"max_position_embeddings": 40, "rope_parameters": STRETCHED}},
    ],
    ids=["old", "new", "per call", "positions"],
)
async def test_a_text_that_it_would_cut_is_refused(saved, tmp_path, changes):
    folder = change(edited(saved, tmp_path), changes)
    longest = "x" * (40 - len("B[user]\n"))
    async with running(folder) as engine:
        (vector,) = await engine.embed([longest])
        with pytest.raises(InvalidRequestError, match=r"is 40 tokens.*41 tokens.*max_seq_length"):
            await engine.embed([longest + "x"])
    expected = load(folder).encode(longest, normalize_embeddings=True)
    assert vector == pytest.approx(expected.tolist(), abs=2e-5)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"modules.json": modules("Transformer", "Pooling", "LSTM")}, "LSTM"),
        ({"modules.json": modules("Transformer", "Pooling", package="own")}, "own.Transformer"),
        ({POOLING: {"pooling_mode": "median"}}, "median"),
        ({BERT: {"config_kwargs": {"is_causal": False}}}, "is_causal"),
        ({MODEL: {"model_type": "CrossEncoder"}}, "CrossEncoder"),
    ],
)
async def test_what_hocket_lacks_is_named(saved, tmp_path, changes, named):
    async with running(change(edited(saved, tmp_path), changes)) as engine:
        with pytest.raises(InvalidRequestError, match=named):
            await engine.embed(["text"])
