"""BERT and its kin embed and rerank as sentence-transformers does."""

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from hocket import CheckpointError, InvalidRequestError
from tests.support import encoders
from tests.support.checkpoints import edited
from tests.support.encoders import LAYOUTS
from tests.support.engines import cases, running

TEXTS = ["A text.", "A text. It goes on for more than a page or two.", "", "naïve 你好"]


def sentence_model(folder, mode, dense, seed=0):
    torch.manual_seed(seed)
    trunk = modules.Transformer(encoders.checkpoint("bert", seed), max_seq_length=64)
    pooling = modules.Pooling(48, mode, include_prompt=False)
    later = [
        modules.Dense(48, 20, use_residual=True),
        modules.Normalize(),
        modules.Dense(20, 20, bias=False, activation_function=torch.nn.GELU()),
    ]
    prompts = {"query": "Q: ", "document": "Passage: ", "other": "Sort: "}
    model = SentenceTransformer(
        modules=[trunk, pooling, *(later if dense else [])], prompts=prompts, device="cpu"
    )
    model.save(str(folder))
    return model


@pytest.mark.parametrize(
    ("mode", "dense"),
    cases([("mean", True), ("cls", False), ("max", True), ("mean", False)], quick=[("mean", True)]),
)
async def test_pooling_dense_layers_and_prompts(tmp_path, mode, dense):
    model = sentence_model(tmp_path / "model", mode, dense)
    long = "word " * 2000
    async with running(str(tmp_path / "model")) as engine:
        for name in None, "query", "other":
            texts = [*TEXTS, long]
            found = await engine.embed(texts, prompt_name=name, truncate_prompt_tokens=-1)
            expected = model.encode(texts, prompt_name=name, normalize_embeddings=True)
            np.testing.assert_allclose(found, expected, atol=1e-5)
        cosines = model.similarity(model.encode_query(["Why?"]), model.encode_document(TEXTS))
        np.testing.assert_allclose(await engine.rerank("Why?", TEXTS), cosines[0], atol=1e-5)
        with pytest.raises(InvalidRequestError, match=r"is 64 tokens.*max_seq_length"):
            await engine.embed([long[:100]])
        with pytest.raises(InvalidRequestError, match=r"^query: .*query resulted in \d+ tokens"):
            await engine.rerank(long[:100], TEXTS)
        with pytest.raises(InvalidRequestError, match=r"^documents: This .*documents\[1\]"):
            await engine.rerank("Why?", ["a", long[:100]])
        with pytest.raises(InvalidRequestError, match=r"prompt_name: .* query, document, other"):
            await engine.embed(TEXTS, prompt_name="passage")
        if dense:
            sentence_model(tmp_path / "retrained", mode, dense, seed=1)
            with pytest.raises(InvalidRequestError, match=r"2_Dense/model\.safetensors"):
                await engine.update_weights(tmp_path / "retrained")


@pytest.mark.parametrize(
    ("kind", "layout"),
    cases(
        [(kind, name) for kind in ("bert_ranker", "xlm_ranker") for name in LAYOUTS],
        quick=[("bert_ranker", "split"), ("xlm_ranker", "whole")],
    ),
)
async def test_pairs_get_a_cross_encoders_scores(kind, layout):
    folder = encoders.checkpoint(kind)
    reference = CrossEncoder(folder, device="cpu")
    documents = [*TEXTS, "long " * 100]
    async with running(folder, max_model_len=128, **LAYOUTS[layout]) as engine:
        for query in "Which?", "A query that is too long itself. " * 3, "long " * 200:
            found = await engine.rerank(query, documents, truncate_prompt_tokens=-1)
            expected = reference.predict([(query, each) for each in documents], batch_size=1)
            np.testing.assert_allclose(found, expected, atol=1e-5)
        # The library's truncation would make 16 million pairs of pieces of these.
        (shortest,) = await engine.rerank("a" * 4000, ["b" * 4000], truncate_prompt_tokens=5)
        assert shortest == pytest.approx(reference.predict(("a", "b")), abs=1e-5)
        assert await engine.rerank("Which?", []) == []
        with pytest.raises(InvalidRequestError, match=r"is 128 tokens.*documents\[4\]"):
            await engine.rerank("Which?", documents)
        with pytest.raises(InvalidRequestError, match="rerank"):
            await engine.embed(["a"])
        with pytest.raises(InvalidRequestError, match="only rerank"):
            await engine.complete(["a"])


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"architectures": ["BertForTokenClassification"]}, "neither embeds nor reranks"),
        ({"id2label": {"0": "no", "1": "yes"}, "label2id": {}}, "2 labels"),
        ({"sbert_ce_default_activation_function": "os.system"}, "activation os.system"),
    ],
)
async def test_other_heads_are_refused_by_name(tmp_path, changes, cause):
    with pytest.raises(CheckpointError, match=cause):
        async with running(edited(encoders.checkpoint("bert_ranker"), tmp_path, **changes)):
            pass
