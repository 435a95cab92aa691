"""Whatever files a checkpoint keeps its tokenizer in, the ids and templates are AutoTokenizer's."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import sentencepiece
import tokenizers
import transformers
from tokenizers import normalizers, processors

from hocket import EngineConfig, InvalidRequestError, SamplingParams
from hocket.engine.request_settings import RequestSettings
from hocket.engine.unsupported import Unsupported
from hocket.engine.validation import Validator
from hocket.models import child
from hocket.models.weights.checkpoint import Checkpoint, CheckpointError
from hocket.runtime.settings import EngineInfo
from hocket.text import files, resolver
from tests.support import checkpoints
from tests.support.checkpoints import edited
from tests.support.engines import running, whole

TEXTS = ["a word", " a", "wa</s>word </s> a", "x<|new|>y <|new|> a", "e\u0301 12345 你\n\n b's"]
MESSAGES = [{"role": "user", "content": "wa</s>word<|new|>"}]
NEW = {"content": "<|new|>", "special": True, "normalized": False}
OTHER = "{{ messages[0].content }}{{ eos_token }}{{ turn_token }}!"


def write(folder, file, content):
    Path(folder, file).parent.mkdir(exist_ok=True)
    Path(folder, file).write_text(content if isinstance(content, str) else json.dumps(content))


def configure(folder, **settings):
    stored = json.loads(Path(folder, "tokenizer_config.json").read_text())
    write(folder, "tokenizer_config.json", stored | settings)


def llama_2(folder, **settings):
    """Its tokenizer.json marks a word's start after every special token."""
    backend = checkpoints.sentencepiece()
    backend.pre_tokenizer = None
    steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    backend.normalizer = normalizers.Sequence(steps)
    backend.save(f"{folder}/tokenizer.json")
    configure(folder, tokenizer_class="LlamaTokenizer", unk_token="</s>", **settings)


def vocabulary_and_merges(folder):
    Path(folder, "tokenizer.json").unlink()
    vocab = checkpoints.byte_level().get_vocab() | {"wo": 258}
    tokenizers.models.BPE(vocab, [("w", "o")]).save(folder)
    configure(folder, tokenizer_class="GPT2Tokenizer", add_bos_token=True)


def sentencepiece_model(folder):
    trainer = sentencepiece.SentencePieceTrainer
    Path(folder, "tokenizer.json").unlink()
    options = {"vocab_size": 280, "model_type": "bpe", "byte_fallback": True, "minloglevel": 2}
    with Path(folder, "tokenizer.model").open("wb") as file:
        trainer.train(sentence_iterator=iter(["a word or two"] * 9), model_writer=file, **options)
    configure(folder, tokenizer_class="LlamaTokenizer", add_bos_token=True)


def named_files(folder):
    write(folder, "chat_template.jinja", OTHER)
    write(folder, "additional_chat_templates/tool_use.jinja", "{{ tools }}")


LAYOUTS = {
    "added_tokens_decoder": lambda f: configure(f, added_tokens_decoder={"258": NEW}),
    "added_tokens.json": lambda f: write(f, "added_tokens.json", {"<|new|>": 258}),
    "special_tokens_map": lambda f: write(f, "special_tokens_map.json", {"bos_token": "<|new|>"}),
    "a token's own name": lambda f: configure(f, turn_token="<|new|>", chat_template=OTHER),
    "split_special_tokens": lambda f: configure(f, split_special_tokens=True),
    "a class's own rules": lambda f: configure(f, tokenizer_class="Qwen2Tokenizer"),
    "legacy": lambda f: llama_2(f, legacy=True),
    "not legacy": lambda f: llama_2(f, legacy=False),
    "no prefix space": lambda f: llama_2(f, add_prefix_space=False),
    "vocab.json": vocabulary_and_merges,
    "tokenizer.model": sentencepiece_model,
    "chat_template.jinja": lambda f: write(f, "chat_template.jinja", OTHER),
    "additional_chat_templates": named_files,
    "a list of templates": lambda f: configure(
        f, chat_template=[{"name": "rag", "template": "?"}, {"name": "default", "template": OTHER}]
    ),
}


@pytest.fixture
def folder(tiny, tmp_path):
    return edited(tiny("spare_rows"), tmp_path)


def validator_of(folder, **settings):
    config = EngineConfig(folder, **settings)
    sizes = dict.fromkeys(EngineInfo.__struct_fields__, 1000)
    requests = RequestSettings(config, Checkpoint.open(folder))
    resolved = SimpleNamespace(
        config=config, request_settings=requests, model=None, unsupported=Unsupported()
    )
    return Validator(resolved, EngineInfo(**sizes), media=None, find_adapter=None)


@pytest.mark.parametrize("layout", LAYOUTS)
async def test_ids_and_templates_are_transformers_own(folder, layout):
    LAYOUTS[layout](folder)
    oracle = transformers.AutoTokenizer.from_pretrained(folder)
    validator = validator_of(folder)
    for text in TEXTS:
        assert (await validator.completion(text, None)).prompt == oracle.encode(text)
    expected = oracle.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    assert (await validator.chat(MESSAGES, None)).prompt == expected
    assert validator.tokenizer.vocab() == oracle.get_vocab()
    if isinstance(oracle.chat_template, dict):
        assert validator.tokenizer.resolved.templates == oracle.chat_template


def test_a_byte_level_tokenizer_that_names_llamas_class_keeps_its_spaces(folder):
    configure(folder, tokenizer_class="LlamaTokenizerFast")
    expected = checkpoints.byte_level().encode("a word").ids
    assert validator_of(folder).tokenizer.encode_now("a word") == expected


async def test_a_processors_template_serves_where_there_is_no_other(folder):
    configure(folder, chat_template=None)
    write(folder, "chat_template.json", {"chat_template": OTHER})
    validator = validator_of(folder)
    job = await validator.chat([{"role": "user", "content": "hi"}], None)
    assert validator.tokenizer.decode(job.prompt) == "hi</s>!"


async def test_a_prompt_that_brings_its_bos_keeps_its_eos(folder):
    backend = checkpoints.byte_level()
    backend.post_processor = checkpoints.WITH_EOS
    backend.save(f"{folder}/tokenizer.json")
    assert (await validator_of(folder).completion("<s>a", None)).prompt == backend.encode("a").ids


def test_lower_case_comes_before_a_tokenizers_own_normalising(folder):
    llama_2(folder)
    configure(folder, tokenizer_class="TokenizersBackend")
    tokenizer = validator_of(folder).tokenizer
    lowered = tokenizer.lower_cased().encode_now("A Word")
    assert lowered == tokenizer.encode_now("a word") != tokenizer.encode_now("A Word")


def test_a_checkpoints_code_is_never_run(folder):
    write(folder, "own.py", f"open({folder + '/ran'!r}, 'w')")
    configure(folder, tokenizer_class="Own", auto_map={"AutoTokenizer": [None, "own.Own"]})
    with pytest.raises(CheckpointError, match="custom code"):
        validator_of(folder)
    assert not Path(folder, "ran").exists()


def test_a_vocabulary_that_cannot_be_read_is_named_and_leaves_ids(folder, caplog):
    Path(folder, "tokenizer.json").rename(Path(folder, "tokenizer.model"))
    assert validator_of(folder).tokenizer is None
    assert "cannot load tokenizer.model" in caplog.text


def test_a_process_without_torch_gets_the_same_tokenizer_and_stays_without(folder):
    llama_2(folder, legacy=False)
    code = f"""
import sys
from hocket.models.weights.checkpoint import Checkpoint
from hocket import EngineConfig
from hocket.engine.request_settings import RequestSettings
settings = RequestSettings(EngineConfig({folder!r}), Checkpoint.open({folder!r}))
print(settings.tokenizer.encode_now({TEXTS[2]!r}))
assert "torch" not in sys.modules
"""
    uncached = os.environ | {"HF_ASSETS_CACHE": f"{folder}/assets"}
    printed = subprocess.check_output([sys.executable, "-c", code], env=uncached)
    oracle = transformers.AutoTokenizer.from_pretrained(folder)
    assert json.loads(printed) == oracle.encode(TEXTS[2])


def test_the_process_runs_again_only_if_its_answer_could_differ(folder, monkeypatch):
    asked = []

    def process(script, question, answer_type):
        asked.append(question)
        with monkeypatch.context() as patch:
            patch.setitem(sys.modules, configuration.__name__, configuration)
            return resolver.resolve(Path(question[0]), question[1])

    def start():
        return validator_of(folder).tokenizer.encode_now("<|new|>"), len(asked)

    cache = Path(folder, "assets")
    configuration = sys.modules["transformers.configuration_utils"]
    monkeypatch.delitem(sys.modules, configuration.__name__)
    monkeypatch.setattr(child, "ask_a_process", process)
    monkeypatch.setattr(child.hub_constants, "HF_ASSETS_CACHE", str(cache))
    spelt, _ = start()
    assert start() == (spelt, 1)
    (entry,) = cache.glob("hocket/tokenizers/*")
    entry.write_bytes(entry.read_bytes()[:100])
    assert start() == start() == (spelt, 2)
    configure(folder, added_tokens_decoder={"258": NEW})
    assert start() == start() == ([0, 258], 3)
    monkeypatch.setattr(files, "version", lambda _: "another")
    assert start() == start() == ([0, 258], 4)
    monkeypatch.setattr(child.hub_constants, "HF_ASSETS_CACHE", str(entry))  # No folder fits there.
    assert start() == ([0, 258], 5)


async def test_code_llamas_infilling_is_refused_and_not_read_as_text(folder):
    llama_2(folder)
    configure(folder, tokenizer_class="CodeLlamaTokenizer")
    validator = validator_of(folder)
    oracle = transformers.AutoTokenizer.from_pretrained(folder)
    assert (await validator.completion("a word", None)).prompt == oracle.encode("a word")
    with pytest.raises(InvalidRequestError, match="<FILL_ME>"):
        await validator.completion("a <FILL_ME> word", None)


async def test_a_chat_reply_starts_a_text_and_a_completion_continues_one(folder):
    llama_2(folder, added_tokens_decoder={"287": NEW | {"special": False}})
    word = checkpoints.sentencepiece().token_to_id("▁w")
    params = SamplingParams(max_tokens=2, logit_bias={word: 100})
    async with running(folder) as engine:
        assert (await whole(engine.chat(MESSAGES, params))).text == "w w"
        assert (await whole(engine.generate("a", params))).text == " w w"
        spaced = SamplingParams(regex=" w", logit_bias={word: 100})
        assert (await whole(engine.chat(MESSAGES, spaced))).text == " w"
        added = SamplingParams(regex=r"<\|new\|>", logit_bias={287: 100})
        assert (await whole(engine.generate("a", added))).text == "<|new|>"


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("pair", ["$A $B </s>", "<s> $A </s> $B:1 </s>:1"])
async def test_texts_that_may_be_cut_get_the_post_processors_tokens(llama, tmp_path, order, pair):
    folder = edited(llama, tmp_path / "model")
    backend = checkpoints.byte_level()
    template = processors.TemplateProcessing("$A </s>", pair, [("<s>", 0), ("</s>", 1)])
    backend.post_processor = processors.Sequence([processors.ByteLevel(), template][::order])
    write(folder, "tokenizer.json", backend.to_str())
    tokenizer = RequestSettings(EngineConfig(folder), Checkpoint.open(folder)).tokenizer
    for texts in ["Who?"], ["Who?", "The pilot."]:
        ids, _ = await tokenizer.encode_cut(texts, 100)
        assert ids == backend.encode(*texts).ids
