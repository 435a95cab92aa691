"""Sparse attention's choice in plain torch, and transformers' models under double sparsity."""

import torch
import transformers

from hocket.models.caches import Paged
from hocket.models.kernels.ops import Choosing
from tests.support.tiny_models import auto_class


def kept_by(scores, choosing, prompt_len=0):
    """[heads, rows, rows] -> flags of the same shape, for the tokens that each row attends to."""
    seen = Paged(
        layer=0,
        heads=1,
        head_dim=1,
        query_heads=1,
        window=choosing.window,
        chunked=choosing.chunked,
    )
    kept = torch.zeros_like(scores, dtype=torch.bool)
    for row in range(scores.shape[1]):
        start = seen.first_visible(row)
        ours = scores[:, row, start : row + 1].clone()
        ours[:, : choosing.first] = torch.inf
        ours[:, ours.shape[1] - min(choosing.last, ours.shape[1]) :] = torch.inf
        best = ours.argsort(dim=1, descending=True, stable=True)
        kept[:, row].scatter_(1, start + best[:, : None if row < prompt_len else choosing.count], 1)
    return kept


def products(queries, labels):
    """[rows, heads, dim] and [rows, label_heads, dim] -> [label_heads, group, rows, rows]"""
    return torch.einsum("qhgd,khd->hgqk", queries.unflatten(1, (labels.shape[1], -1)), labels)


@torch.no_grad()
def sparse_logits(folder, ids, prompt_len, channels, setting):
    """As docs/sparsity.md states the rule. `channels` are a channel file's, one a layer."""
    tokens = setting["tokens"]
    layers = iter(channels.values())

    def attend(module, query, key, value, mask, scaling, sliding_window=None, s_aux=None, **_):
        window = sliding_window or 0
        first = 0 if window else min(4, tokens // 8)
        choosing = Choosing(tokens, first, max(1, tokens // 4), window)
        queries, keys = query[0].transpose(0, 1), key[0].transpose(0, 1)
        labelled = torch.tensor(next(layers))[:, : setting["channels"]]
        labels = keys * torch.zeros(keys.shape[1:]).scatter_(1, labelled, 1)
        kept = kept_by(products(queries, labels).amax(1), choosing, prompt_len)
        scores = (products(queries, keys) * scaling).masked_fill(~kept[:, None], -torch.inf)
        if s_aux is not None:
            sinks = s_aux.view(len(scores), -1, 1, 1).expand(-1, -1, len(ids), 1)
            scores = torch.cat([scores, sinks], 3)
        mixed = scores.softmax(3)[..., : len(ids)] @ value[0][:, None]
        return mixed.flatten(0, 1).transpose(0, 1)[None], None

    transformers.AttentionInterface.register("double_sparsity", attend)
    loader = auto_class(transformers.AutoConfig.from_pretrained(folder))
    model = loader.from_pretrained(folder, dtype=torch.float32)
    model.config._attn_implementation_internal = "double_sparsity"
    return model(input_ids=torch.tensor([ids]), use_cache=False).logits[0]
