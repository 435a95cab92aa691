"""A reply's tokens attend to the best few, by one rule, whatever else the engine does."""

import json
import random

import pytest

from hocket import CheckpointError, EngineConfig, InvalidRequestError
from hocket.cli.main import main
from hocket.models.sparsity import DoubleSparsity
from tests.support.checkpoints import REAL_MODEL, edited
from tests.support.comparison import SETTINGS, TOLERANCE, distance, faults, scored
from tests.support.engines import across_a_kill, cases, greedy, prompt, running
from tests.support.random_features import random_settings
from tests.support.sparse import sparse_logits
from tests.support.tiny_models import checkpoint

FEW = {"channels": 4, "tokens": 10}
NATIVE = ["llama", "qwen3", "qwen3_moe"]
HOSTED = ["gpt_oss", "qwen3_next", "granitemoe"]


@pytest.fixture
def used(monkeypatch):
    """The channels that each shard was given."""
    seen = []
    use = DoubleSparsity.use
    monkeypatch.setattr(DoubleSparsity, "use", lambda s, given: seen.append(given) or use(s, given))
    return seen


def assert_follows_the_rule(model, channels, *results):
    for result in results:
        prompt_len = len(result.prompt_token_ids)
        ids = result.prompt_token_ids + result.token_ids
        rows = sparse_logits(model, ids, prompt_len, channels, FEW).log_softmax(1)[prompt_len - 1 :]
        for row, entry in zip(rows[:-1], result.logprobs, strict=True):
            assert entry.logprob == pytest.approx(row[entry.token_id].item(), abs=TOLERANCE)
            assert entry.logprob == pytest.approx(row.max().item(), abs=TOLERANCE)


@pytest.mark.parametrize("name", cases(["qwen3", "gpt_oss", "gemma4_text"], quick=["qwen3"]))
@pytest.mark.parametrize("tokens", [100, 10**9])
async def test_with_room_for_every_token_it_is_dense_attention(tiny, device, name, tokens):
    model = tiny(name) if name in NATIVE else checkpoint(name)
    setting = {"channels": 2, "tokens": tokens}
    async with running(model, device=device, double_sparsity=setting, **SETTINGS) as engine:
        assert await faults(engine, model) == []


@pytest.mark.parametrize("seed", cases(range(24), quick=[0]))
async def test_labels_follow_their_pages_under_random_features(
    tiny, device, random_drafts, used, seed
):
    draw = random.Random(f"sparse {seed}")
    name = [*NATIVE, *HOSTED][seed % 6]
    model = tiny(name) if name in NATIVE else checkpoint(name)
    draft = tiny(name, 0.005) if name in NATIVE else checkpoint(name, noise=0.005)
    settings = random_settings(draw, draft) | {"device": device, "kv_cache_tokens": 112}
    # With more shards than KV heads, each would choose for its own query heads.
    settings["tensor_parallel_size"] = draw.choice([1, 2])
    settings["data_parallel_size"] = 2 if "moe" in name and seed > 12 else 1
    stem = prompt(33)
    async with running(model, double_sparsity=FEW, **settings) as engine:
        prompts = [stem + prompt(4), stem, prompt(2), prompt(1), prompt(9), prompt(20)]
        results = await engine.complete(prompts, scored(50))
        # This reply's pages are in the cache, but a prompt must not take them.
        again = prompt(9) + results[4].token_ids
        results += await engine.complete([again, stem + prompt(5)], scored(6))
        stats = await engine.stats()
    assert stats.preemptions > 0
    assert (stats.handoffs > 0) == bool(settings["prefill_replicas"])
    assert all(channels == used[0] for channels in used)
    assert_follows_the_rule(model, used[0], *results)
    assert distance(model, results[0]) > 0.01


@pytest.mark.exhaustive
async def test_with_room_for_every_token_a_scaled_fp8_cache_gives_the_same(tiny, device):
    logprobs = []
    for setting in None, {"tokens": 100}:
        settings = {"kv_cache_dtype": "fp8", "double_sparsity": setting, "device": device}
        async with running(tiny("qwen3"), **settings) as engine:
            (result,) = await engine.complete([prompt(40)], scored(9))
        logprobs.append([entry.logprob for entry in result.logprobs])
    assert logprobs[1] == pytest.approx(logprobs[0], abs=0.02)


async def test_a_prompt_hits_an_earlier_prompts_pages_and_not_its_replys(llama):
    async with running(llama, double_sparsity=FEW) as engine:
        (first,) = await engine.complete([prompt(40)], greedy(40))
        (second,) = await engine.complete([prompt(40) + first.token_ids], greedy(1))
    assert second.usage.cached_tokens == 32


async def test_a_new_replica_keeps_the_channels_and_the_stream(llama, used):
    async with running(llama, double_sparsity=FEW) as engine:
        result = await across_a_kill(engine, engine.generate(prompt(30), scored(60)))
    assert len(used) == 2 and used[0] is used[1]
    assert_follows_the_rule(llama, used[0], result)


@pytest.mark.exhaustive
async def test_every_layout_finds_the_same_channels(tiny, used):
    for layout in {}, {"tensor_parallel_size": 3, "pipeline_parallel_size": 2}:
        async with running(tiny("qwen2"), double_sparsity=FEW, **layout):
            pass
    assert len(used) == 7 and used[0] == used[-1]


@pytest.mark.exhaustive
async def test_a_real_model_copies_a_far_fact_with_32_channels_and_64_tokens():
    filler = "The river is wide. The road is long. We walk on, and rest at noon. " * 120
    text = f"Note: the secret code is 48213.\n{filler}\nAs noted above, the secret code is"
    setting = {"channels": 32, "tokens": 64}
    async with running(REAL_MODEL, dtype="auto", double_sparsity=setting) as engine:
        (result,) = await engine.complete([text], greedy(6))
    assert len(result.prompt_token_ids) > 2000
    assert result.text == " 48213"


@pytest.mark.parametrize(
    ("name", "reason"), [("deepseek", "no layer of ordinary attention"), ("glm5", "own indexer")]
)
async def test_latent_attention_is_refused_by_name(tiny, name, reason):
    with pytest.raises(CheckpointError, match=f"double_sparsity.*{reason}"):
        async with running(tiny(name), double_sparsity=FEW):
            pass


@pytest.mark.parametrize("given", [{"tokens": 0}, {"channel": 3}, {"channels": "x"}, True])
def test_a_bad_setting_is_refused(given):
    with pytest.raises(ValueError, match="double_sparsity"):
        EngineConfig("model", double_sparsity=given)


def calibrate(model, output, *flags):
    local = ["--executor", "local", "--device", "cpu", "--max-model-len", "64"]
    return main(["calibrate", model, "-o", str(output), *local, *map(str, flags)])


@pytest.fixture(scope="module")
def channel_file(llama, tmp_path_factory):
    path = tmp_path_factory.mktemp("channels") / "channels.json"
    assert calibrate(llama, path, "--tokens", 200) == 0
    return path


async def test_a_files_channels_are_used_wherever_its_model_is_copied(
    llama, channel_file, tmp_path, monkeypatch
):
    monkeypatch.delattr("hocket.actors.sparsity.measure_channels")
    setting = FEW | {"channel_file": channel_file}
    async with running(edited(llama, tmp_path), double_sparsity=setting) as engine:
        results = await engine.complete([prompt(30)], scored(9))
    assert_follows_the_rule(llama, json.loads(channel_file.read_text())["channels"], *results)


async def test_real_weights_never_meet_channels_that_were_chosen_on_dummy_ones(llama, channel_file):
    async with running(llama, load_format="dummy", double_sparsity=FEW) as engine:
        with pytest.raises(InvalidRequestError, match="give it a channel_file"):
            await engine.update_weights(llama)
    setting = FEW | {"channel_file": channel_file}
    async with running(llama, load_format="dummy", double_sparsity=setting) as engine:
        await engine.update_weights(llama)
        results = await engine.complete([prompt(30)], scored(9))
    assert_follows_the_rule(llama, json.loads(channel_file.read_text())["channels"], *results)


async def test_a_file_made_for_other_weights_is_refused(retrained, channel_file):
    with pytest.raises(CheckpointError, match="made for another model"):
        async with running(retrained, double_sparsity={"channel_file": channel_file}):
            pass


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda text: text[:50], "not one that `hocket calibrate` writes"),
        (lambda text: "{}", "not one that `hocket calibrate` writes"),
        (lambda text: text.replace("[[", "[[99,"), "is damaged"),
    ],
)
async def test_a_damaged_file_is_refused(llama, channel_file, tmp_path, change, reason):
    (tmp_path / "file").write_text(change(channel_file.read_text()))
    with pytest.raises(CheckpointError, match=reason):
        async with running(llama, double_sparsity={"channel_file": tmp_path / "file"}):
            pass


def test_a_text_gives_one_file_however_it_was_saved_and_shows_progress(llama, tmp_path, capsys):
    text = "The tide came in.\nIt went out again.\n" * 4
    (tmp_path / "clean").write_text(text)
    (tmp_path / "saved").write_text(f"\ufeff{text}\n\n", newline="\r\n")
    for name in "clean", "saved":
        assert calibrate(llama, tmp_path / f"{name}.json", "--text", tmp_path / name) == 0
    assert (tmp_path / "clean.json").read_text() == (tmp_path / "saved.json").read_text()
    assert "passage 3 of 3" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "output", "reason"),
    [
        (b"short", "out", "needs at least 16"),
        ("text".encode("utf-16"), "out", "not UTF-8"),
        (b"x" * 99, "text", "is the text itself"),
        (b"x" * 99, "missing/out", "its folder does not exist"),
    ],
)
def test_calibrate_names_a_mistake_and_writes_nothing(
    llama, tmp_path, capsys, content, output, reason
):
    (tmp_path / "text").write_bytes(content)
    assert calibrate(llama, tmp_path / output, "--text", tmp_path / "text") == 1
    assert reason in capsys.readouterr().err
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [content]
