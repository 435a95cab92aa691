"""The standard workloads: greedy, EOS ignored, with distinct random prompts as token ids."""

import json
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers

ANY_VOCABULARY = 256  # a server does not tell its model's size

# With almost no model, only the engine's own cost is left.
HOST_MODEL: dict[str, Any] = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 1024,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 2048,
}


@dataclass(frozen=True)
class Workload:
    requests: int  # or conversations, if they have several turns
    at_once: int
    tokens_in: int
    tokens_out: int
    shared: int = 0  # more tokens, in front, that every prompt has in common
    counts_prompts: bool = False
    turns: int = 1
    added: int = 0  # to the conversation so far, by each later turn

    def prompt_length(self, turn: int) -> int:
        return self.shared + self.tokens_in + turn * (self.tokens_out + self.added)

    def prompts(self, vocab_size: int, seed: int) -> list[list[int]]:
        """Each conversation's last prompt, with random tokens in the places of its replies.

        Another seed gives prompts that share nothing with these.
        """
        draw = random.Random(seed)
        tokens = range(vocab_size // 100, vocab_size * 9 // 10)
        prefix = draw.choices(tokens, k=self.shared)
        own = self.prompt_length(self.turns - 1) - self.shared
        return [prefix + draw.choices(tokens, k=own) for _ in range(self.requests)]

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its reply have."""
        return self.prompt_length(self.turns - 1) + self.tokens_out

    @property
    def counted_tokens(self) -> int:
        if self.counts_prompts:
            return self.requests * self.context
        return self.requests * self.turns * self.tokens_out


WORKLOADS = {
    "single": Workload(2, 1, 32, 128),
    "chat": Workload(32, 16, 128, 64),
    "prefill": Workload(8, 4, 1024, 8, counts_prompts=True),
    "prefix": Workload(32, 8, 32, 16, shared=512),
    "agent": Workload(4, 4, 2048, 64, turns=4, added=128),
    "host": Workload(256, 128, 16, 128),
}
# For a model of billions of weights on a few cores, where each of those would take minutes.
SHORT_WORKLOADS = {
    "single": Workload(1, 1, 16, 32),
    "chat": Workload(16, 16, 32, 16),
    "prefill": Workload(1, 1, 512, 1, counts_prompts=True),
}


def write_config(folder: str | Path, config: dict[str, object]) -> str:
    """A checkpoint for `load_format="dummy"`."""
    Path(folder, "config.json").write_text(json.dumps(config))
    return str(folder)


def write_tokenizer(folder: str | Path, vocab_size: int) -> None:
    """With a word for each token, so that random weights have text to stream."""
    words = tokenizers.models.WordLevel({f"w{i}": i for i in range(vocab_size)}, "w0")
    Path(folder, "tokenizer.json").write_text(tokenizers.Tokenizer(words).to_str())
    Path(folder, "tokenizer_config.json").write_text(
        '{"tokenizer_class": "PreTrainedTokenizerFast"}'
    )


def write_host_model(folder: str) -> str:
    write_tokenizer(folder, HOST_MODEL["vocab_size"])
    return write_config(folder, HOST_MODEL)
