import math
import shutil
from pathlib import Path

import pytest
import torch

from hocket import CheckpointError, InvalidRequestError
from hocket.models.weights.checkpoint import Checkpoint
from hocket.models.weights.reader import Reader
from tests.support import tiny_models
from tests.support.checkpoints import LLAMA3_ROPE, edited
from tests.support.engines import cases, greedy, prompt, running
from tests.support.reference import assert_greedy
from tests.support.rewrites import with_tensors


async def one(model, **settings):
    async with running(model, micro_batching="off", **settings) as engine:
        (result,) = await engine.complete([prompt(90)], greedy(6, logprobs=0))
    return result


@pytest.mark.parametrize("scale", [1, -2])
async def test_a_tied_checkpoint_may_store_its_head_too(llama, tmp_path, scale):
    def add_head(tensors):
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"] * scale

    folder = with_tensors(edited(llama, tmp_path), add_head)
    assert_greedy(folder, await one(folder))


@pytest.mark.exhaustive
@pytest.mark.parametrize("model_type", ["gemma3_text", "gemma3"])
async def test_a_hosted_models_stored_head_wins_over_its_tie(model_type, tmp_path):
    def add_head(tensors):
        (name,) = (name for name in tensors if name.endswith("embed_tokens.weight"))
        tensors[name.replace("model.embed_tokens", "lm_head")] = tensors[name].flip(0)

    model = tiny_models.checkpoint(model_type, tie_word_embeddings=True)
    folder = with_tensors(edited(model, tmp_path), add_head)
    assert_greedy(folder, await one(folder, tensor_parallel_size=2, pipeline_parallel_size=2))


async def test_an_untied_checkpoint_without_a_head_cannot_generate(llama, tmp_path):
    with pytest.raises(InvalidRequestError, match="no output head"):
        await one(edited(llama, tmp_path, tie_word_embeddings=False))


@pytest.mark.parametrize(
    ("tensor", "message"), [(torch.ones(71), "shape"), (torch.ones(72).char(), "quantisation")]
)
async def test_a_wrong_tensor_is_named(llama, tmp_path, tensor, message):
    folder = with_tensors(
        edited(llama, tmp_path), lambda t: t.update({"model.norm.weight": tensor})
    )
    with pytest.raises(CheckpointError, match=rf"model\.norm\.weight.*{message}"):
        await one(folder, tensor_parallel_size=2)


@pytest.mark.parametrize("file", ["model.safetensors", "config.json", "tokenizer.json"])
async def test_a_file_cut_short_is_named(llama, tmp_path, file):
    path = Path(edited(llama, tmp_path), file)
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(CheckpointError, match=file):
        await one(str(tmp_path))


@pytest.mark.parametrize("end", [0, 100, -1])
def test_an_unfinished_download_is_told_as_such(llama, tmp_path, end):
    path = Path(edited(llama, tmp_path), "model.safetensors")
    path.write_bytes(path.read_bytes()[:end])
    with pytest.raises(CheckpointError, match="is cut short or damaged"):
        Checkpoint.open(str(tmp_path)).tensor_files()


def test_an_empty_name_is_not_the_working_folder(llama, monkeypatch):
    monkeypatch.chdir(llama)
    with pytest.raises(CheckpointError, match="neither a folder nor"):
        Checkpoint.open("")


async def test_files_saved_on_windows_give_the_same_result(llama, tmp_path):
    for path in list(Path(edited(llama, tmp_path)).glob("*.json")):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n") + b"\r\n\r\n")
    saved, clean = await one(str(tmp_path)), await one(llama)
    for result in saved, saved.choices[0], clean, clean.choices[0]:
        result.fingerprint = None  # It is of the files' bytes.
    assert saved == clean


@pytest.mark.parametrize("type_key", ["type", "rope_type"])
async def test_the_old_spelling_of_rope_settings_is_the_same_model(tiny, tmp_path, type_key):
    scaling = {k: v for k, v in LLAMA3_ROPE.items() if not k.startswith("rope_")} | {
        type_key: "llama3"
    }
    old = edited(
        tiny("llama3"), tmp_path, drop=["rope_parameters"], rope_theta=5000, rope_scaling=scaling
    )
    assert_greedy(tiny("llama3"), await one(old))


async def test_a_window_that_never_slides_is_exact(tiny, tmp_path):
    folder = edited(tiny("mistral"), tmp_path, sliding_window=96)
    assert_greedy(folder, await one(folder, max_model_len=96))


async def test_each_rank_reads_only_its_slice(tiny, monkeypatch):
    write = Reader.write
    read = {}

    def recording(reader, weights, **options):
        for name, binding in weights.bindings.items():
            share = math.prod(binding.held.shape) / math.prod(weights.shapes[name])
            read.setdefault(name, []).append(share)
        write(reader, weights, **options)

    monkeypatch.setattr(Reader, "write", recording)
    await one(tiny("qwen2"), tensor_parallel_size=2)
    shares = [shares for name, shares in read.items() if "norm" not in name]
    assert len(shares) == 22
    assert all(sum(pair) == pytest.approx(1) and max(pair) < 0.55 for pair in shares)


async def test_dummy_weights_need_only_a_config_and_are_one_model(llama, tmp_path, device):
    shutil.copy(Path(llama, "config.json"), tmp_path)
    dummy = {"load_format": "dummy", "device": device}
    alone = await one(str(tmp_path), **dummy)
    sharded = await one(str(tmp_path), tensor_parallel_size=2, **dummy)
    assert sharded.token_ids == alone.token_ids
    assert sharded.logprobs[0].logprob == pytest.approx(alone.logprobs[0].logprob, abs=1e-4)
    async with running(str(tmp_path), **dummy) as engine:
        with pytest.raises(InvalidRequestError, match=r"prompt.*tokenizer"):
            await engine.complete(["text"])
    with pytest.raises(CheckpointError, match="safetensors"):
        await one(str(tmp_path))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
async def test_sixteen_bit_logprobs_stay_near_the_reference(tiny, device, dtype):
    from tests.support.reference import logits

    result = await one(tiny("qwen3"), dtype=dtype, device=device)
    expected = logits(tiny("qwen3"), prompt(90) + result.token_ids).log_softmax(1)[89:]
    for row, entry in zip(expected, result.logprobs, strict=False):
        assert entry.logprob == pytest.approx(row[entry.token_id].item(), abs=0.15)


@pytest.mark.parametrize(
    "model_type", cases(["gpt_oss", "nemotron_h", "qwen3_next"], quick=["gpt_oss"])
)
async def test_a_hosted_models_dummy_weights_are_finite_and_one_model(model_type, tmp_path):
    shutil.copy(Path(tiny_models.checkpoint(model_type), "config.json"), tmp_path)
    dummy = {"load_format": "dummy", "model_impl": "transformers"}
    alone = await one(str(tmp_path), **dummy)
    sharded = await one(str(tmp_path), tensor_parallel_size=2, **dummy)
    assert sharded.token_ids == alone.token_ids
    assert sharded.logprobs[0].logprob == pytest.approx(alone.logprobs[0].logprob, abs=1e-4)
