"""Engines with random settings, and users with random parameters, against transformers."""

import asyncio
import math
from contextlib import aclosing

import msgspec
import torch
import transformers

from hocket import Result, SamplingParams
from tests.support import checkpoints, reference
from tests.support.engines import prompt, running

BYTES = checkpoints.byte_level()
WORDS = "[a-f]{3,}!"
FEW_TOKENS = [checkpoints.EOS, *map(BYTES.token_to_id, "abcdef!")]
BAD_WORDS = ["f", "aa", "bb", "ab", "ca", "de", "ed", "ccc", "bad", "dddd"]


async def assert_sampled(engine, model, ids, params, result, ended=True):
    """Each token of each choice is what transformers' logits give after the tokens before it."""
    job = await engine.validator.completion(ids, msgspec.structs.replace(params, lora=None))
    assert len(result.choices) == job.n or not ended
    for choice in result.choices:
        sampling = job.request(0, choice.index).sampling
        tokens = choice.token_ids
        rows = reference.logits(model, job.prompt + tokens)[len(job.prompt) - 1 :]
        for count, token in enumerate(tokens):
            row = with_bans(rows[count], params, tokens[:count])
            if job.grammar:
                row = row.where(_allowed(tokens[:count], sampling.stop_ids), -math.inf)
            assert token == reference.sample(row, sampling, job.prompt, tokens[:count])
        assert len(tokens) <= job.max_tokens
        assert not sampling.stop_ids & set(tokens[:-1])
        if ended:
            assert len(tokens) == job.max_tokens or tokens[-1] in sampling.stop_ids


def with_bans(row, params, generated):
    """A request's words lie within its reply, so no token of theirs stands for the prompt."""
    if params.bad_words:
        words = [BYTES.encode(word, add_special_tokens=False).ids for word in params.bad_words]
        ban = transformers.NoBadWordsLogitsProcessor(words)
        row = ban(torch.tensor([[-1, *generated]]), row[None])[0]
    if params.allowed_token_ids:
        allowed = torch.isin(torch.arange(len(row)), torch.tensor(params.allowed_token_ids))
        row = row.where(allowed, -math.inf)
    return row


def _allowed(tokens, stop_ids):
    """What `WORDS` permits, worked out without llguidance."""
    text, allowed = "".join(map(BYTES.id_to_token, tokens)), torch.zeros(258, dtype=torch.bool)
    letters = "" if text.endswith("!") else "abcdef" + "!" * (len(text) >= 3)
    allowed[[BYTES.token_to_id(letter) for letter in letters]] = True
    allowed[list(stop_ids)] = text.endswith("!")
    return allowed


def random_params(draw):
    regex = draw.choice([None, None, WORDS])
    return SamplingParams(
        max_tokens=draw.choice([1, 2, 3, 12, 24]),
        min_tokens=draw.choice([None, 1]),
        temperature=draw.choice([0, 0.8, 1.3]),
        top_k=draw.choice([None, 20]),
        top_p=draw.choice([None, 0.8]),
        min_p=draw.choice([None, 0.1]),
        seed=draw.randrange(99),
        n=draw.choice([1, 1, 2]),
        stop_token_ids=draw.sample(range(100 if regex else 0, 258), 8),
        regex=regex,
        presence_penalty=draw.choice([None, 1]),
        frequency_penalty=draw.choice([None, 1]),
        repetition_penalty=draw.choice([None, 1.5]),
        logit_bias=draw.choice([None, {9: 4, 10: -100}]),
        cache_salt=draw.choice([None, "A"]),
        priority=draw.choice([None, None, -1, 1]),
        bad_words=draw.choice([None, draw.sample(BAD_WORDS, 6)]),
        allowed_token_ids=draw.choice([None, None, FEW_TOKENS]),
    )


def random_settings(draw, draft_model):
    pools = draw.choice([0, 0, 1])
    return {
        "tensor_parallel_size": draw.choice([1, 1, 2, 3]),
        "pipeline_parallel_size": draw.choice([1, 1, 2]),
        "prefill_replicas": pools,
        "decode_replicas": pools,
        "speculative_model": draw.choice([None, "ngram", draft_model]),
        "micro_batching": draw.choice(["on", "off"]),
        "micro_batching_layers": draw.choice([None, (0, 1), (1, 2)]),
        "overlap_scheduling": draw.random() < 0.75,
        "enable_prefix_caching": draw.random() < 0.75,
        "enforce_eager": draw.random() < 0.25,
        "max_num_seqs": draw.choice([3, 8]),
        "max_num_batched_tokens": draw.choice([7, 64]),
        "kv_cache_tokens": draw.choice([96, 160]),
    }


async def compare_at_random(model, draw, settings, embeds=True, served=None):
    """Twelve users with random parameters, of whom some leave early, and three long replies.

    `served` is a quantised checkpoint to run instead, of which `model` is the dequantised twin.
    With `enable_lora` most users have adapters. Meanwhile one is replaced, and one unloaded.
    """
    models = {}  # by fingerprint
    begun = asyncio.Event()

    async def load(name, seed):
        from tests.support import adapters  # Importing PEFT takes seconds.

        made = adapters.make(model, seed)
        await engine.load_lora(name, made.folder)
        models[engine.fingerprint_of(name)] = made.merged

    async def change_adapters():
        await begun.wait()
        await engine.unload_lora("b")
        await load("a", 1)

    async def user(ids, params, patience=0):
        if settings.get("enable_lora") and params is not long_reply:
            params.lora = draw.choice([None, "a", "a", "b", "c"])
        given = ids
        if embeds and params.seed % 3 == 0 and not params.repetition_penalty:
            given = reference.embeds(model, ids)
        chunks = []
        async with aclosing(engine.generate(given, params)) as stream:
            async for chunk in stream:
                chunks.append(chunk)
                begun.set()
                if len(chunks) == patience:
                    break
        right = models[chunks[0].fingerprint] if params.lora else model
        await assert_sampled(engine, right, ids, params, Result.of(chunks), ended=not patience)

    stem = prompt(50)
    prompts = [stem[: draw.randrange(50)] + prompt(3, seed) for seed in range(12)]
    # Three of these outgrow a pool, and their few tokens repeat, so that n-grams match.
    long_reply = SamplingParams(
        max_tokens=settings["kv_cache_tokens"] // 2,
        seed=1,
        n=3 * settings.get("data_parallel_size", 1),
        ignore_eos=True,
        logit_bias=dict.fromkeys(range(2, 6), 6),
        bad_words=['!"', "###", "$!$"],  # of those tokens
    )
    async with running(served or model, **settings) as engine:
        users = [user(ids, random_params(draw), draw.choice([0, 0, 1, 4])) for ids in prompts]
        if settings.get("enable_lora"):
            for seed, name in enumerate("abc"):
                await load(name, seed)
            users.append(change_adapters())
        await asyncio.gather(*users, user(prompt(3), long_reply))
        # Timing decides whether the long replies meet: among the others, and after hand-offs.
        for _ in range(10):
            if not (await engine.stats()).preemptions:
                await user(prompt(3), long_reply)
        stats = await engine.stats()
    assert stats.preemptions > 0
    assert (stats.split_steps > 0) == (settings["micro_batching"] == "on")
    assert (stats.draft_tokens > 0) == bool(settings["speculative_model"])
    assert (stats.handoffs > 0) == bool(settings["prefill_replicas"])
