"""Fused operations give what torch's own do, whatever the code around them views or changes."""

import pytest
import torch
from torch.nn import functional

from hocket import SamplingParams
from hocket.models.hosted.model import HostedModel
from hocket.runtime.messages import Admission, Sampling, Step
from tests.support import reference, tiny_models
from tests.support.engines import prompt, running
from tests.support.runners import run, runner_for

pytest.importorskip("triton")
from hocket.models.hosted import fusion
from hocket.models.hosted.ropes import Turn

pytestmark = pytest.mark.cuda
DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


@pytest.fixture
def launches(monkeypatch):
    """How many tensors each launch writes."""
    written = []
    compute = fusion.compute

    def counted(expressions, outputs):
        written.append(len(outputs))
        compute(expressions, outputs)

    monkeypatch.setattr(fusion, "compute", counted)
    return written


def norm(x):
    wide = x.float()
    return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).type_as(x)


def residual_and_norm(x, y, w):
    total = x + norm(y) * (1.0 + w)
    return total, norm(total)


def activations(x, y, w):
    gated = functional.silu(x) * functional.gelu(y) - functional.gelu(x, approximate="tanh")
    return gated + x.relu().square() / (2 + y.sigmoid()), (-x).clamp(max=0.5).addcmul(y, w)


def small_steps(x, y, w):
    return (functional.softplus(x.float() * 8).log(),)


def strided(x, y, w):
    low, high = x.chunk(2, -1)
    return (low * high + y[..., ::2] * y[:, :, :1, 1::2] * x[..., :1],)


def a_source_changes_later(x, y, w):
    doubled = x * 2
    x.zero_()
    y[0, 0] = doubled[0, 1]
    return doubled, x, y


def changes_in_place(x, y, w):
    total = x + y
    before = total * 3
    view = total.view(-1, total.shape[-1])
    total *= w
    after = view + 1
    total[0, 0].mul_(2)
    return before, after, view


def other_views(x, y, w):
    total = x + y
    turned = total.transpose(1, 2) * 2
    groups = norm(total.view(-1, 4))
    return turned.transpose(1, 2).view(-1), groups, total[0, 1:] + 1, total.mT.reshape(-1)


def other_arguments(x, y, w):
    total = torch.add(x + 1, y, alpha=2)
    return (
        total.sum(1, keepdim=True),
        total.mean(-1),
        total.div(2, rounding_mode="floor"),
        1 - total,
    )


def zeros(x, y, w):
    filled = x.new_zeros(3, 24)
    filled[1] = w
    return filled, x + x.new_zeros(24), x.new_zeros(2, 5), norm(y.new_zeros(2, 4))


def other_layout(x, y, w):
    return ((x + 1).contiguous(memory_format=torch.channels_last),)


def indexes(x, y, w):
    order = (x * y).argmax(-1).view(-1) % 2
    return (x + 1)[0, order], torch.cat([x + 2, y], 1), torch.cat([y * 2], 1), (w * 2).sum() * x


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(
    ("code", "written"),
    [
        (residual_and_norm, [2]),
        (activations, [2]),
        (strided, [1]),
        *(
            (each, None)
            for each in (small_steps, other_layout, a_source_changes_later, changes_in_place)
        ),
        *((each, None) for each in (other_views, other_arguments, zeros, indexes)),
    ],
)
def test_results_are_torchs_own(code, written, dtype, launches):
    def given():
        generator = torch.Generator().manual_seed(0)
        shapes = (1, 5, 3, 24), (1, 5, 3, 24), (24,)
        return [torch.randn(shape, generator=generator).to(DEVICE, dtype) for shape in shapes]

    with torch.inference_mode():
        expected = code(*given())
        inputs = given()
        with fusion.Fusion(DEVICE) as mode:
            results = code(*inputs)
            with mode.paused(*results):
                pass
    tolerance = 1e-5 if dtype == torch.float32 else 4e-3
    torch.testing.assert_close(results, expected, rtol=tolerance, atol=tolerance)
    assert [x.stride() for x in results] == [x.stride() for x in expected]
    assert launches
    assert written is None or launches == written


def test_a_tensor_that_outlives_the_forward_gets_its_values():
    x = torch.arange(6.0, device=DEVICE).view(2, 3)
    with fusion.Fusion(DEVICE) as mode:
        kept = x[0] + 1
        assert (x * kept).tolist() == [[0, 2, 6], [3, 8, 15]]
    mode.compute_all()
    assert kept.tolist() == [1, 2, 3]


def test_a_nan_passes_through_clamps():
    x = torch.tensor([[torch.nan, -1.0, 2.0]], device=DEVICE)
    with fusion.Fusion(DEVICE):
        found = x.relu().clamp(0, 1).tolist()
    assert str(found) == "[[nan, 0.0, 1.0]]"


@pytest.mark.parametrize("turn", [Turn(), Turn(shared=True), Turn(interleaved=True)])
@pytest.mark.parametrize("angles", [4, 12])
def test_a_heads_norm_and_rope_are_one_launch(turn, angles, launches):
    x = torch.randn(5, 3, 48, device=DEVICE)[..., :24]
    weight = torch.randn(24, device=DEVICE)
    cos, sin = torch.randn(2, 5, angles, device=DEVICE)
    with fusion.Fusion(DEVICE) as mode:
        turned = mode.rotate(mode.rms_norm(x, weight, 1e-6), cos, sin, turn).cpu()
    torch.testing.assert_close(turned, turn((norm(x) * weight).cpu(), cos.cpu(), sin.cpu()))
    assert launches == [1]


def test_a_ranks_columns_are_widened_with_zeros(launches):
    x = torch.randn(1, 3, 7, device=DEVICE)
    expected = torch.zeros(1, 3, 20, device=DEVICE)
    expected[..., [2, 3, 4, 10, 11, 12, 19]] = x
    with fusion.Fusion(DEVICE) as mode:
        whole = mode.widened(x, [range(2, 5), range(10, 13), range(19, 20)], 20)
        found = (whole + 1).tolist()
    assert found == (expected + 1).tolist()
    assert launches == [2]


QUICK = ["qwen3_5_moe_text"]
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2}
GEMMA4_EXPERTS["moe_intermediate_size"] = 32
TYPES = [*tiny_models.MAIN_TYPES, "glm4", "nemotron", "gemma2", "cohere", "olmo2", "llama4_text"]
TYPES.append("gemma4_text with experts")


@pytest.mark.parametrize(
    "model_type",
    [pytest.param(name, marks=() if name in QUICK else pytest.mark.exhaustive) for name in TYPES],
)
async def test_a_fused_model_gives_transformers_logprobs(model_type, launches):
    """In two halves, which take turns. Without a GPU, the hooks run the CPU's kernels."""
    name, _, has_experts = model_type.partition(" with ")
    folder = tiny_models.checkpoint(name, **GEMMA4_EXPERTS if has_experts else {})
    settings = {"dtype": "float32", "model_impl": "transformers", "micro_batching": "on"}
    runner = runner_for(folder, 8, DEVICE.type, max_num_seqs=2, **settings)
    assert not runner.model.implementation.fuses  # It is eager.
    runner.model.implementation.fuses = True
    text = prompt(7)
    pages = [(number, 0, 0, 1) for number in range(len(runner.store.groups))]
    admission = Admission(0, text, 0, len(text), Sampling(logprobs=0))
    steps = (
        Step(0, [admission], pages, [0], [7], [0], longest=7, split=3),
        Step(1, [], [], [0], [1], [0], longest=8),
    )
    for step in steps:
        result = await run(runner, step)
        expected = reference.logits(folder, text)[-1].log_softmax(0)[result.tokens[0]]
        assert result.logprobs[0].logprob == pytest.approx(expected.item(), abs=1e-4)
        text = [*text, result.tokens[0]]
    assert launches


@pytest.mark.exhaustive
@pytest.mark.parametrize("model_type", ["qwen3_5_moe_text", "gpt_oss"])
async def test_two_ranks_give_them_too(model_type, launches, monkeypatch):
    folder = tiny_models.checkpoint(model_type)
    text = prompt(7)
    async with running(folder, tensor_parallel_size=2, enforce_eager=True) as engine:
        monkeypatch.setattr(HostedModel, "_fusion", lambda self: fusion.Fusion(self._ops.device))
        (result,) = await engine.complete([text], SamplingParams(max_tokens=1, logprobs=0))
    expected = reference.logits(folder, text)[-1].log_softmax(0)[result.token_ids[0]]
    assert result.logprobs[0].logprob == pytest.approx(expected.item(), abs=1e-4)
    assert launches
