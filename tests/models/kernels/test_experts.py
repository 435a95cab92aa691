"""Each device's `ExpertOps`, against a row at a time in plain torch."""

import math
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from hocket.models.kernels.experts import SQUARED_RELU, SWIGLU, ExpertActivation, Routing
from hocket.models.kernels.ops import GELU_TANH
from hocket.models.weights.matrices import SectionedStack
from tests.models.kernels.test_quantised import FORMATS, random_rows
from tests.support.kernels import assert_close, plain, randn

exhaustive = partial(pytest.param, marks=pytest.mark.exhaustive)
ROUTINGS = {
    "softmax": Routing(3),
    "as they are": Routing(15, normalise=False),
    "groups": Routing(4, sigmoid=True, scale=2.5, groups=3, top_groups=2),
}
GPT_OSS = ExpertActivation(1.702, limit=0.5, offset=1.0, interleaved=True)


def gpt_oss(x):
    gate = x[::2].clamp(max=0.5)
    return (x[1::2].clamp(-0.5, 0.5) + 1) * gate * (1.702 * gate).sigmoid()


ACTIVATIONS = {
    "swiglu": (SWIGLU, lambda x: torch.nn.functional.silu(x.chunk(2)[0]) * x.chunk(2)[1]),
    "gelu": (
        ExpertActivation(GELU_TANH.linear, GELU_TANH.cubic),
        lambda x: torch.nn.functional.gelu(x.chunk(2)[0], approximate="tanh") * x.chunk(2)[1],
    ),
    "gpt-oss": (GPT_OSS, gpt_oss),
    "relu2": (SQUARED_RELU, lambda x: x.relu() ** 2),
}


def routed(logits, routing, correction):
    """One row's shares by expert."""
    scores = logits.sigmoid() if routing.sigmoid else logits.softmax(0)
    candidates = (scores + correction).tolist()
    groups = [group.tolist() for group in torch.arange(len(logits)).chunk(routing.groups)]
    groups.sort(key=lambda group: -sum(sorted(candidates[each] for each in group)[-2:]))
    allowed = [expert for group in groups[: routing.top_groups] for expert in group]
    best = sorted(allowed, key=lambda expert: -candidates[expert])[: routing.top_k]
    total = scores[best].sum() if routing.normalise else 1
    return best, scores[best] / total * routing.scale


@pytest.mark.parametrize("rows", [2, exhaustive(9)])
@pytest.mark.parametrize("routing", ROUTINGS.values(), ids=ROUTINGS)
def test_a_row_gets_its_best_experts(ops, routing, rows, monkeypatch):
    if not ops.host_reads_are_free:
        monkeypatch.setattr("hocket.models.kernels.cuda.expert_ops._ROUTER_DEPTH", 32)
    x = randn(ops, rows, 40)
    weight = torch.randn(15, 40) / 6
    bias = torch.randn(15)
    correction = torch.randn(15) - 1 if routing.sigmoid else None
    given = [None if each is None else each.to(ops.device) for each in (bias, correction)]
    for _ in range(2):  # The first launch must leave its counters at zero.
        x = -x
        chosen, shares = ops.experts.route(x, weight.to(ops.device), routing, *given)
    for row, logits in enumerate(plain(x) @ weight.T + bias):
        best, expected = routed(logits, routing, 0 if correction is None else correction)
        assert chosen[row].tolist() == best
        torch.testing.assert_close(plain(shares[row]), expected)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("routing", ROUTINGS.values(), ids=ROUTINGS)
def test_ties_and_nans_still_give_real_and_distinct_experts(ops, routing):
    logits = torch.tensor([[0.0], [-math.inf], [math.nan]]).repeat(1, 15)
    chosen, shares = ops.experts.choose(logits.to(ops.device), routing)
    for row in chosen.tolist():
        assert len(set(row) & set(range(15))) == routing.top_k
    assert shares[0].isfinite().all()
    assert shares[2].isnan().all()


@pytest.mark.parametrize("routing", ROUTINGS.values(), ids=ROUTINGS)
def test_experts_own_scales_change_the_shares_and_not_the_choice(ops, routing):
    logits = torch.randn(3, 15).to(ops.device)
    scales = torch.randn(15).to(ops.device)
    chosen, shares = ops.experts.choose(logits, routing)
    again, scaled = ops.experts.choose(logits, routing, scales=scales)
    assert again.equal(chosen)
    torch.testing.assert_close(scaled, shares * scales[chosen])


def test_pairs_are_sorted_by_expert_and_name_their_adapters_factors(ops, monkeypatch):
    if not ops.host_reads_are_free:
        monkeypatch.setattr("hocket.models.kernels.cuda.expert_ops._SORT_BLOCK", 32)
    chosen = torch.randint(-1, 7, (23, 3))
    chosen[chosen == 3] = 2
    places = torch.randint(-1, 2, (23,))
    held = range(2, 5)
    pairs = ops.experts.dispatch(chosen.to(ops.device), held, 7, places.to(ops.device))
    assert sorted(pairs.order.tolist()) == list(range(69))
    factors = torch.full_like(chosen, -1)
    for local, expert in enumerate(held):
        ours = pairs.order[pairs.bounds[local] : pairs.bounds[local + 1]]
        assert sorted(ours.tolist()) == (chosen.flatten() == expert).nonzero().flatten().tolist()
        for place in range(2):
            factors[(chosen == expert) & (places == place).unsqueeze(1)] = place * len(held) + local
    assert pairs.factors.tolist() == factors.flatten().tolist()


class Mixture:
    """Experts 2 to 4 of `total`. A row's experts follow from its values alone."""

    def __init__(self, ops, activation, format=None, total=64, hidden=96, width=48):
        self.ops = ops
        self.activation, self.reference = ACTIVATIONS[activation]
        self.held = range(2, 5)
        self.total = total
        outputs = 2 * width if self.activation.gated else width
        self.up, self.up_weights = self._stack(outputs, hidden, format)
        self.down, self.down_weights = self._stack(hidden, width, format)
        self.up_bias = randn(ops, total, outputs) / 4
        self.down_bias = randn(ops, total, hidden) / 4

    def _stack(self, outputs, inputs, format):
        stack = self.ops.stack(len(self.held), outputs, inputs, format)
        weights = {}
        for local, expert in enumerate(self.held):
            if format:
                rows = random_rows(format, outputs, inputs)
            else:
                rows = plain(randn(self.ops, outputs, inputs) / inputs**0.5)
            stack.write(local, 0, rows)
            weights[expert] = rows.dequantise() if format else rows
        return stack, weights

    def route(self, x):
        shares, chosen = x[:, :7].float().topk(3)
        return chosen - 1, shares.clamp(0.1, 0.5)

    def fused(self, x):
        ops = self.ops.experts
        chosen, shares = self.route(x)
        pairs = ops.dispatch(chosen, self.held, self.total, None)
        inner = ops.multiply(self.up, x, pairs, self.up_bias, self.activation)
        return ops.multiply(self.down, inner, pairs, self.down_bias, shares=shares)

    def step_by_step(self, x):
        """As in a step with adapters."""
        ops = self.ops.experts
        chosen, shares = self.route(x)
        pairs = ops.dispatch(chosen, self.held, self.total, torch.full_like(chosen[:, 0], -1))
        inner = ops.activate(ops.multiply(self.up, x, pairs, self.up_bias), self.activation)
        return ops.combine(ops.multiply(self.down, inner, pairs, self.down_bias), pairs, shares)

    def expected(self, x):
        out = torch.zeros(x.shape)
        for row, (chosen, shares) in enumerate(zip(*self.route(x), strict=True)):
            for expert, share in zip(chosen.tolist(), shares.tolist(), strict=True):
                if expert in self.held:
                    inner = self.up_weights[expert] @ plain(x[row]) + plain(self.up_bias[expert])
                    result = self.down_weights[expert] @ self.reference(inner)
                    out[row] += share * (result + plain(self.down_bias[expert]))
        return out


@pytest.fixture
def junk(monkeypatch):
    """What no kernel has written is NaN, so that reading it shows."""
    new_empty = torch.Tensor.new_empty

    def spoiled(*args, **kwargs):
        tensor = new_empty(*args, **kwargs)
        return tensor.fill_(math.nan) if tensor.is_floating_point() else tensor

    monkeypatch.setattr(torch.Tensor, "new_empty", spoiled)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("activation", "format", "total", "rows"),
    [
        ("swiglu", None, 64, 3),  # not sorted
        ("gpt-oss", "nvfp4", 6, 5),
        exhaustive("relu2", None, 64, 1),
        exhaustive("gelu", None, 6, 40),
        exhaustive("swiglu", None, 6, 300),
        exhaustive("swiglu", "nvfp4", 6, 150),
    ],
)
def test_rows_get_the_weighted_sum_of_their_held_experts(
    ops, junk, activation, format, total, rows
):
    if rows > 100 and format and ops.dtype == torch.float32:
        pytest.skip("it has one tile")
    mixture = Mixture(ops, activation, FORMATS.get(format), total)
    x = randn(ops, rows, 96)
    x[1:2, 3:6] = -9  # None of its experts is held.
    expected = mixture.expected(x)
    assert_close(ops, mixture.fused(x), expected)
    if rows < 100:
        assert_close(ops, mixture.step_by_step(x), expected)


@pytest.mark.exhaustive
def test_programs_that_share_out_the_inputs_also_share_the_weighted_sum(ops, junk):
    rows = random_rows(FORMATS["gptq"], 8, 1024)
    stack = ops.stack(1, 8, 1024, rows.format)
    stack.write(0, 0, rows)
    chosen = torch.tensor([[0, 1, 0]], device=ops.device)
    pairs = ops.experts.dispatch(chosen, range(1), 2, None)
    for _ in range(2):  # The first launch must leave its counters at zero.
        x = randn(ops, 3, 1024)
        mixed = ops.experts.multiply(stack, x, pairs, shares=x.new_ones(1, 3))
        assert_close(ops, mixed, plain(x[::2]).sum(0, keepdim=True) @ rows.dequantise().T)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("rows", [1, exhaustive(9)])
def test_a_stack_in_sections_multiplies_as_a_whole_one(ops, junk, rows):
    weights = randn(ops, 5, 24, 16) / 4
    bias = randn(ops, 5, 24)
    held = range(1, 4)
    extents = [(range(1), range(24)), (range(1, 3), range(8)), (range(1, 3), range(8, 24))]
    sections = [SimpleNamespace(experts=each, rows=span, columns=None) for each, span in extents]
    stacks = [ops.stack(len(experts), len(span), 16) for experts, span in extents]
    for (experts, span), stack in zip(extents, stacks, strict=True):
        for local, expert in enumerate(experts):
            stack.write(local, 0, weights[held[expert], span.start : span.stop])
    x = randn(ops, rows, 16)
    pairs = ops.experts.dispatch(torch.arange(5, device=ops.device).repeat(rows, 1), held, 5, None)
    results = SectionedStack(ops.experts, sections, stacks).multiply(x, pairs, bias)
    expected = (plain(weights[1:4]) @ plain(x).T).sum(0).T + plain(bias[1:4]).sum(0)
    assert_close(ops, ops.experts.combine(results, pairs, x.new_ones(rows, 5)), expected)
