"""A setup's checkpoint, and prompts for it that no server has seen."""

import random
from pydoc_data.topics import topics

import tokenizers

from benchmarks.features.table import Setup, Size
from benchmarks.harness.checkpoints import folder_of, random_checkpoint

_TEXT_CHARACTERS = 200_000


class Inputs:
    def __init__(self, setup: Setup) -> None:
        """Real weights get real text, on which routing and sampling depend: Python's help."""
        if isinstance(setup.model, str):
            self.model = setup.model
            file = folder_of(setup.model) / "tokenizer.json"
            self._tokenizer = tokenizers.Tokenizer.from_file(str(file))
            words = "".join(topics.values())[:_TEXT_CHARACTERS].split()
            self._text = self._encode(" ".join(words))
        else:
            self.model = random_checkpoint(setup.model)
            self._text = random.choices(range(16, setup.model["vocab_size"]), k=50_000)

    def prompts(self, size: Size, seed: int, ending: str = "") -> list[list[int]]:
        """Each begins with two stray tokens, so that it hits no prefix cache."""
        draw = random.Random(seed)
        last = self._encode(ending) if ending else []
        length = size.tokens_in - 2 - len(last)
        assert length >= 0, "the ending leaves no room in the prompt"
        starts = draw.sample(range(len(self._text) - length), size.requests)
        return [
            draw.choices(self._text, k=2) + self._text[at : at + length] + last for at in starts
        ]

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False).ids
