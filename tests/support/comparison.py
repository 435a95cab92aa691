"""The requests on which an engine must agree with transformers, and how far apart the two are."""

import torch

from tests.support import reference
from tests.support.engines import greedy, prompt

TOLERANCE = 1e-3
# Steps of 40 tokens cut the longer prompts into chunks, and pack the shorter ones together.
SETTINGS = {"max_num_batched_tokens": 40, "max_num_seqs": 4, "max_model_len": 128}
_ALTERNATIVES = 5


def scored(max_tokens, **params):
    return greedy(max_tokens, logprobs=_ALTERNATIVES, **params)


def distance(folder, result, among=slice(None)):
    """The largest error of a greedy reply's logprobs, or of its choice of the best `among` some."""
    ids = result.prompt_token_ids + result.token_ids
    expected = reference.logits(folder, ids).log_softmax(1)
    entries = dict(enumerate(result.logprobs, len(result.prompt_token_ids)))
    errors = [expected[at - 1, among].max() - expected[at - 1, ids[at]] for at in entries]
    if result.prompt_logprobs:
        entries |= dict(enumerate(result.prompt_logprobs[1:], 1))
    for position, entry in entries.items():
        found = entry.top | {ids[position]: entry.logprob}
        errors += [abs(logprob - expected[position - 1, token]) for token, logprob in found.items()]
    return torch.stack(errors).nan_to_num(torch.inf).max().item()


def mean_distance(folder, results):
    """The mean error of the prompts' logprobs, for results that are meant only to be close."""
    errors = []
    for result in results:
        expected = reference.logits(folder, result.prompt_token_ids).log_softmax(1)
        for row, entry in zip(expected[:-1], result.prompt_logprobs[1:], strict=True):
            errors.append(abs(entry.logprob - row[entry.token_id]))
    return torch.stack(errors).nan_to_num(torch.inf).mean().item()


def assert_exact(folder, *results, among=slice(None)):
    distances = [distance(folder, result, among) for result in results]
    assert max(distances) <= TOLERANCE, distances


async def scored_replies(engine):
    """A prompt in chunks and a short one beside it, with the logprobs of all their tokens."""
    everything = scored(4, prompt_logprobs=_ALTERNATIVES)
    return await engine.complete([prompt(50), prompt(3)], everything)


async def faults(engine, folder):
    """What an engine that was started with `SETTINGS` gets wrong."""
    stem = prompt(70)  # longer than three windows
    everything = scored(20, prompt_logprobs=_ALTERNATIVES)
    (chunked,) = await engine.complete([stem], scored(2, prompt_logprobs=_ALTERNATIVES))
    packed = await engine.complete([prompt(length) for length in (5, 1, 23, 50)], everything)
    shared = await engine.complete([stem[:66] + prompt(9), stem + prompt(2)], scored(4))

    found = []
    for case, results in {"chunked": [chunked], "packed": packed, "shared prefix": shared}.items():
        worst = max(distance(folder, result) for result in results)
        if worst > TOLERANCE:
            found.append(f"{case}: off by {worst:.2g}")
    if not all(result.usage.cached_tokens for result in shared):
        found.append("shared prefix: no hit")
    return found
