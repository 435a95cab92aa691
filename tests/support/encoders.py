"""Tiny encoders and encoder-decoders, audio for them, and what transformers makes of both."""

import functools
import io
import json
import tempfile
from pathlib import Path

import numpy as np
import soundfile
import torch
import transformers
from tokenizers import processors

from tests.support import tiny_models
from tests.support.checkpoints import BOS, EOS, byte_level

PAD = 2
WHISPER_TOKENS = [
    *("<|startoftranscript|>", "<|en|>", "<|de|>", "<|fr|>", "<|translate|>", "<|transcribe|>"),
    *("<|startofprev|>", "<|notimestamps|>"),
]
START, ENGLISH, GERMAN, FRENCH, TRANSLATE, TRANSCRIBE, BEFORE, NO_TIMES = range(258, 266)
# For a model that only encodes.
LAYOUTS = {
    "whole": {},
    "small steps": {"max_num_batched_tokens": 9, "kv_cache_tokens": 128},
    "split": {"tensor_parallel_size": 2, "micro_batching": "on"},
    "hand-off": {"prefill_replicas": 1, "decode_replicas": 1},
}
_IDS = {"bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": PAD}
_BERT = _IDS | {
    "vocab_size": 258,
    "hidden_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "intermediate_size": 80,
    "max_position_embeddings": 131,
}
_BOTH_STACKS = _IDS | {
    "d_model": 48,
    **{f"{stack}_layers": count for stack, count in (("encoder", 3), ("decoder", 2))},
    **{f"{stack}_attention_heads": 3 for stack in ("encoder", "decoder")},
    **{f"{stack}_ffn_dim": 80 for stack in ("encoder", "decoder")},
}
_T5 = _IDS | {
    "vocab_size": 258,
    "d_model": 40,
    "d_kv": 16,
    "d_ff": 72,
    "num_heads": 3,
    "num_layers": 3,
    "num_decoder_layers": 2,
    "relative_attention_num_buckets": 8,
    "relative_attention_max_distance": 20,
    "decoder_start_token_id": PAD,
}
_WHISPER = {"vocab_size": 266, "max_source_positions": 50, "max_target_positions": 48}
_KINDS = {
    "bert": ("BertModel", _BERT),
    "masked_bert": ("BertForMaskedLM", _BERT),
    "roberta": ("RobertaModel", _BERT | {"type_vocab_size": 1}),
    "xlm-roberta": ("XLMRobertaForMaskedLM", _BERT | {"type_vocab_size": 1}),
    "bert_ranker": ("BertForSequenceClassification", _BERT | {"num_labels": 1}),
    "xlm_ranker": ("XLMRobertaForSequenceClassification", _BERT | {"num_labels": 1}),
    "t5": ("T5ForConditionalGeneration", _T5),
    "flan": (
        "T5ForConditionalGeneration",
        _T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False},
    ),
    "bart": (
        "BartForConditionalGeneration",
        _BOTH_STACKS | {"vocab_size": 258, "max_position_embeddings": 128, "scale_embedding": True},
    ),
    "whisper": ("WhisperForConditionalGeneration", _BOTH_STACKS | _WHISPER),
    # As in many published ones, its tokenizer lacks the tokens for times.
    "timed_whisper": (
        "WhisperForConditionalGeneration",
        _BOTH_STACKS | _WHISPER | {"vocab_size": NO_TIMES + 52},
    ),
}
_GENERATION = {
    "bart": {
        "decoder_start_token_id": EOS,
        "forced_bos_token_id": BOS,
        "forced_eos_token_id": EOS,
        "no_repeat_ngram_size": 2,
        "min_length": 8,
        "num_beams": 4,
    },
    "whisper": {
        "decoder_start_token_id": START,
        "is_multilingual": True,
        "lang_to_id": {"<|en|>": ENGLISH, "<|de|>": GERMAN, "<|fr|>": FRENCH},
        "task_to_id": {"translate": TRANSLATE, "transcribe": TRANSCRIBE},
        "no_timestamps_token_id": NO_TIMES,
        "prev_sot_token_id": BEFORE,
        "suppress_tokens": list(range(START, NO_TIMES + 1)),
        "begin_suppress_tokens": [EOS],
        "max_length": 24,
    },
}
_GENERATION["timed_whisper"] = _GENERATION["whisper"] | {"max_initial_timestamp_index": 9}


@functools.cache
def checkpoint(kind, seed=0):
    folder = Path(tempfile.mkdtemp(dir=tiny_models.scratch()))
    name, sizes = _KINDS[kind]
    model_class = getattr(transformers, name)
    torch.manual_seed(seed)
    model = model_class(model_class.config_class(**sizes))
    if kind == "flan":
        model.lm_head.weight = torch.nn.Parameter(torch.zeros_like(model.lm_head.weight))
    tiny_models.scramble(model)
    model.save_pretrained(folder)
    if model.config.is_encoder_decoder:
        settings = _IDS | {"decoder_start_token_id": PAD} | _GENERATION.get(kind, {})
        (folder / "generation_config.json").write_text(json.dumps(settings))

    backend = byte_level()
    backend.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", "<s> $A </s> $B:1 </s>:1", [("<s>", BOS), ("</s>", EOS)]
    )
    backend.add_special_tokens(WHISPER_TOKENS if "whisper" in kind else [])
    backend.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    settings |= {"tokenizer_class": "TokenizersBackend", "model_max_length": 128}
    if model.config.model_type == "bert":
        settings["model_input_names"] = ["input_ids", "token_type_ids", "attention_mask"]
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return str(folder)


@functools.cache
def model(folder):
    name = transformers.AutoConfig.from_pretrained(folder).architectures[0]
    return getattr(transformers, name).from_pretrained(folder, dtype=torch.float32).eval()


@torch.no_grad()
def mean_vector(folder, ids):
    hidden = model(folder).base_model(torch.tensor([ids])).last_hidden_state[0]
    return torch.nn.functional.normalize(hidden.mean(0), dim=0).tolist()


@torch.no_grad()
def assert_generated(folder, result, tolerance=1e-3, **options):
    """A greedy reply has the tokens of `generate`, and their raw logprobs."""
    reference = model(folder)
    source = torch.tensor([result.prompt_token_ids])
    options = {"max_new_tokens": len(result.token_ids)} | options
    made = reference.generate(
        source, attention_mask=torch.ones_like(source), num_beams=1, **options
    )
    assert result.token_ids == made[0, 1:].tolist()
    expected = reference(source, decoder_input_ids=made[:, :-1]).logits[0].log_softmax(1)
    for row, entry in zip(expected, result.logprobs, strict=True):
        for token, logprob in (entry.top | {entry.token_id: entry.logprob}).items():
            assert abs(logprob - row[token]) < tolerance


def sound(seconds, seed=0, rate=16000):
    """A few tones that come and go, the same at any rate."""
    draw = np.random.default_rng(seed)
    times = np.arange(int(seconds * rate)) / rate
    tones = [
        np.sin(2 * np.pi * pitch * times) * np.sin(2 * np.pi * beat * times) ** 2
        for pitch, beat in zip(draw.uniform(200, 3000, 4), draw.uniform(1, 4, 4), strict=True)
    ]
    return (0.2 * sum(tones)).astype(np.float32)


def audio_file(samples, rate=16000, format="WAV", subtype=None):
    file = io.BytesIO()
    subtype = subtype or ("FLOAT" if format == "WAV" else None)
    soundfile.write(file, samples, rate, subtype, format=format)
    return file.getvalue()


@torch.no_grad()
def transcribed(folder, samples, **options):
    """The tokens of transformers' transcription of one window, without its end."""
    reference = model(folder)
    seconds = reference.config.max_source_positions // 50
    extractor = transformers.WhisperFeatureExtractor(chunk_length=seconds)
    features = extractor(samples, sampling_rate=16000, return_tensors="pt").input_features
    if "language" not in options:
        found = reference.detect_language(features)[0].item()
        names = reference.generation_config.lang_to_id
        options["language"] = next(name for name in names if names[name] == found)
    options = {"task": "transcribe", "force_unique_generate_call": True} | options
    made = reference.generate(features, **options)[0].tolist()
    keys = reference.generation_config
    is_timed = options.get("return_timestamps")
    last_given = keys.task_to_id[options["task"]] if is_timed else keys.no_timestamps_token_id
    text = made[made.index(last_given) + 1 :]
    return [token for token in text if token != reference.config.eos_token_id]
