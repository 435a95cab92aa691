"""BERT, RoBERTa and XLM-R give transformers' hidden states."""

import numpy as np
import pytest

from tests.support import encoders
from tests.support.encoders import LAYOUTS
from tests.support.engines import cases, prompt, running

KINDS = ["bert", "masked_bert", "roberta", "xlm-roberta"]
QUICK = [("masked_bert", "small steps"), ("xlm-roberta", "split")]


@pytest.mark.parametrize(
    ("kind", "layout"), cases([(kind, name) for kind in KINDS for name in LAYOUTS], quick=QUICK)
)
async def test_each_input_is_as_if_alone(kind, layout, device):
    """Some are the start of others, and RoBERTa does not count a padding token's position."""
    folder = encoders.checkpoint(kind)
    text = prompt(128)
    inputs = [text[:size] for size in (64, 128, 1, 33, 64, 2)] + [[5, encoders.PAD, 6, 7]]
    async with running(folder, device=device, **LAYOUTS[layout]) as engine:
        vectors = await engine.embed(inputs[:1]) + await engine.embed(inputs[1:])
        assert ((await engine.stats()).split_steps > 0) == (layout == "split")
    expected = [encoders.mean_vector(folder, ids) for ids in inputs]
    np.testing.assert_allclose(vectors, expected, atol=1e-5)
