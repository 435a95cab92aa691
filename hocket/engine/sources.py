"""Makes an encoder-decoder's job of a text: the encoder's input, and the checkpoint's own rules."""

import hashlib
from dataclasses import replace

import msgspec
import numpy as np

from hocket.engine.generation import DecoderKeys
from hocket.engine.jobs import Job
from hocket.runtime.messages import EncoderInput


def decoder_prompt(keys: DecoderKeys, has_grammar: bool) -> list[int]:
    """A grammar knows no forced first token, so there it is a part of the prompt.

    `allowed_token_ids` counts as a grammar here.
    """
    forced = keys.forced_bos_token_id
    return [keys.start, forced] if has_grammar and forced is not None else [keys.start]


def with_source(job: Job, ids: list[int], keys: DecoderKeys, has_grammar: bool) -> Job:
    """`job` has the `decoder_prompt`."""
    if not has_grammar:
        job = _with_rules(job, keys)
    digest = hashlib.sha256(np.array(ids, np.int64).data).digest()
    return job.after_source(EncoderInput(0, len(ids), digest), ids)


def _with_rules(job: Job, keys: DecoderKeys) -> Job:
    sampling = job.sampling
    least = sampling.min_tokens
    forced = {}
    if keys.forced_bos_token_id is not None:
        forced[0] = [keys.forced_bos_token_id]
    ends = keys.forced_eos_token_id
    listed = [ends] if isinstance(ends, int) else ends or []
    # Unless the caller ignores them.
    if job.max_tokens and (stopping := [token for token in listed if token in sampling.stop_ids]):
        forced[job.max_tokens - 1] = stopping
        least = min(least, job.max_tokens - 1)
    size = keys.no_repeat_ngram_size or 0
    rules = {"forced": forced, "min_tokens": least, "no_repeat_ngram_size": size}
    return replace(job, sampling=msgspec.structs.replace(sampling, **rules))
