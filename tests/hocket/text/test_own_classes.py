"""A checkpoint's own tokenizer class runs only when trusted, and then gives its own ids."""

import base64
import random
from pathlib import Path

import pytest
import transformers

from hocket import CheckpointError, InvalidRequestError
from hocket.models import child
from hocket.models.weights.checkpoint import Checkpoint
from hocket.text import resolver
from hocket.text.files import TokenizerFiles
from hocket.text.tokenizer import Tokenizer
from tests.support.checkpoints import edited
from tests.support.engines import greedy, running, whole

ON_TOKENIZERS = """
from tokenizers import normalizers
from transformers import TokenizersBackend

class Own(TokenizersBackend):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.backend_tokenizer.normalizer = normalizers.Lowercase()
"""
IN_PYTHON = """
from transformers import TokenizersBackend

class Own(TokenizersBackend):
    def encode(self, text, **kwargs):
        return super().encode(text.lower(), **kwargs)
"""
# Its pattern has the script classes and intersections of Kimi's.
ON_TIKTOKEN = r"""
import tiktoken
from tiktoken.load import load_tiktoken_bpe
from transformers import PreTrainedTokenizer

class Own(PreTrainedTokenizer):
    vocab_files_names = {"vocab_file": "tiktoken.model"}

    def __init__(self, vocab_file, **kwargs):
        ranks = load_tiktoken_bpe(vocab_file)
        self.special = {"[EOS]": 290, "<think>": 291, "<|spare|>": 295}
        self.model = tiktoken.Encoding(
            "own",
            pat_str=r"\p{Han}+| ?[\p{L}\p{M}&&[^\p{Han}]]+(?i:'s)?|\p{N}{1,3}|\s+(?!\S)|\s+|.",
            mergeable_ranks=ranks,
            special_tokens=self.special,
        )
        super().__init__(**kwargs)

    vocab_size = 296

    def get_vocab(self):
        return self.special

    def _convert_token_to_id(self, token):
        return self.special[token]

    def encode(self, text):
        return self.model.encode(text, allowed_special="all")
"""
MERGED = ["wo", "rd", "word", " w", " word", "12", "123", "34", "'s", "  ", "a\xe4"]


@pytest.fixture(autouse=True)
def own_caches(tmp_path, monkeypatch):
    monkeypatch.setattr(child.hub_constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    modules = tmp_path / "modules"
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(modules))
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", "")


def with_class(source, folder, code, **settings):
    own = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    model = edited(source, folder, "tokenizer_config.json", ["bos_token"], **own | settings)
    Path(model, "own.py").write_text(f"open({model + '/ran'!r}, 'w').close()\n{code}")
    return model


def with_tiktoken(source, folder):
    added = {
        "290": {"content": "[EOS]", "special": True},
        "291": {"content": "<think>", "special": False},
    }
    model = with_class(source, folder, ON_TIKTOKEN, eos_token="[EOS]", added_tokens_decoder=added)
    Path(model, "tokenizer.json").unlink()
    pieces = [bytes([byte]) for byte in range(256)] + [text.encode("latin-1") for text in MERGED]
    lines = [f"{base64.b64encode(piece).decode()} {rank}\n" for rank, piece in enumerate(pieces)]
    Path(model, "tiktoken.model").write_text("".join(lines))
    return model


def resolve_here(model):
    return resolver.resolve(Path(model), resolver.Question(model, {}, run_code=True))


@pytest.mark.parametrize("model_type", ["llama", "mistral"])
async def test_an_untrusted_class_leaves_ids_and_the_refusal_names_the_setting(
    llama, tmp_path, model_type
):
    model = with_tiktoken(edited(llama, tmp_path / "a", model_type=model_type), tmp_path / "b")
    async with running(model) as engine:
        assert len((await whole(engine.generate([5, 6], greedy(2)))).token_ids) == 2
        for stream in engine.generate("hi"), engine.chat([{"role": "user", "content": "hi"}]):
            with pytest.raises(InvalidRequestError, match="trust_remote_code"):
                await whole(stream)
    assert not Path(model, "ran").exists()


def test_a_checkpoints_own_options_cannot_grant_trust(llama, tmp_path):
    model = with_class(llama, tmp_path, ON_TOKENIZERS)
    with pytest.raises(CheckpointError, match="trust_remote_code"):
        TokenizerFiles(Checkpoint.open(model)).resolve({"trust_remote_code": True})
    assert not Path(model, "ran").exists()


def test_a_class_that_works_in_python_is_refused_and_not_half_run(llama, tmp_path):
    assert "in Python" in resolve_here(with_class(llama, tmp_path, IN_PYTHON))


def test_a_class_on_tiktoken_gives_tiktokens_ids(llama, tmp_path):
    pytest.importorskip("tiktoken")
    model = with_tiktoken(llama, tmp_path / "model")
    oracle = transformers.AutoTokenizer.from_pretrained(model, trust_remote_code=True)
    tokenizer = Tokenizer(resolve_here(model))
    draw = random.Random(0)
    parts = [*MERGED, *"aW 1\n你好!🙂", "[EOS]", "<think>", "<|spare|>"]
    for _ in range(200):
        text = "".join(draw.choices(parts, k=12))
        assert tokenizer.encode_now(text) == oracle.encode(text)
        assert tokenizer.decode(oracle.encode(text)) == text
    assert tokenizer.eos_id == 290
    assert tokenizer.hidden & {290, 291, 295} == {290, 295}


@pytest.mark.exhaustive
async def test_a_trusted_class_runs_in_another_process(llama, tmp_path):
    model = with_class(llama, tmp_path / "model", ON_TOKENIZERS)
    async with running(model, trust_remote_code=True) as engine:
        upper, lower = await engine.complete(["A Word", "a word"], greedy(1))
    assert upper.prompt_token_ids == lower.prompt_token_ids
    assert not (tmp_path / "modules").exists()


@pytest.mark.exhaustive
async def test_a_model_with_a_tiktoken_class_chats_under_a_grammar(tiny, tmp_path):
    pytest.importorskip("tiktoken")
    model = with_tiktoken(tiny("spare_rows"), tmp_path / "model")
    async with running(model, trust_remote_code=True) as engine:
        params = greedy(30, regex="word 你123", ignore_eos=False)
        reply = await whole(engine.chat([{"role": "user", "content": "hi"}], params))
    assert (reply.text, reply.finish_reason) == ("word 你123", "stop")


@pytest.mark.exhaustive
def test_a_package_that_the_class_lacks_is_named(llama, tmp_path):
    model = with_class(llama, tmp_path / "model", f"import no_such_package\n{ON_TOKENIZERS}")
    with pytest.raises(CheckpointError, match="no_such_package"):
        TokenizerFiles(Checkpoint.open(model), trust_remote_code=True).resolve()
