"""Quantised matrices on shards, with no engine around them."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from hocket import CheckpointError
from hocket.models.describe import describe
from hocket.models.kernels.cpu.ops import CpuOps
from hocket.models.kernels.quantised import Quantised
from hocket.models.loader import load_model
from hocket.models.partition import Partition, partition
from hocket.models.weights import buckets, sections
from hocket.models.weights.bindings import Weights
from hocket.models.weights.checkpoint import Checkpoint
from hocket.models.weights.update import Update
from tests.support.checkpoints import edited
from tests.support.quantised import convert, original, quantised
from tests.support.rewrites import FILE

DOWN = "model.layers.0.mlp.down_proj"
CONV = "transformer.h.0.mlp.c_fc.weight"


class PlainMatrix:
    def __init__(self, outputs, inputs, format):
        assert format is None or inputs % format.group == 0
        self.format = format
        self.values = torch.zeros(outputs, inputs)
        self.longest_write = 0

    def write(self, first, rows):
        assert getattr(rows, "format", None) == self.format
        self.longest_write = max(self.longest_write, len(rows))
        plain = rows.dequantise() if isinstance(rows, Quantised) else rows
        self.values[first : first + len(rows)] = plain

    def multiply(self, x, bias=None):
        return x @ self.values.T


class PlainOps(CpuOps):
    def __init__(self):
        super().__init__(torch.float32)
        self.matrices = []

    def matrix(self, outputs, inputs, format=None):
        self.matrices.append(PlainMatrix(outputs, inputs, format))
        return self.matrices[-1]


class Shards:
    def __init__(self, folder, ranks=1, dummy=False, source=None, **settings):
        """A replica that starts after an update has a `source` other than its model's folder."""
        self.info = describe(Checkpoint.open(str(folder)), **settings)
        checkpoint = Checkpoint.open(str(source or folder))
        self.parts = [partition(self.info, rank, ranks) for rank in range(ranks)]
        self.weights = [Weights(PlainOps()) for _ in range(ranks)]
        self.models = [
            load_model(weights, self.info, part, 16, None if dummy else checkpoint).model
            for weights, part in zip(self.weights, self.parts, strict=True)
        ]

    def down(self):
        """The weights by which the shards together multiply, where they divide the columns."""
        width = self.info.spec.intermediate_size
        columns = [
            model._layers[0]._mlp._down(torch.eye(len(part.columns(width))), None)
            for model, part in zip(self.models, self.parts, strict=True)
        ]
        return torch.cat(columns).T

    def update(self, source):
        for weights in self.weights:
            update = Update(weights)
            if isinstance(source, dict):
                parts = buckets.buckets(source.items(), weights.naming, weights.quantisation)
            else:
                parts = [Checkpoint.open(str(source))]
            try:
                for part in parts:
                    update.add(part)
                update.check()
                update.write()
            finally:
                update.close()


def tensors(folder):
    return load_file(Path(folder, FILE))


def changed(folder, destination, name, change):
    stored = tensors(folder)
    stored[name] = change(stored.get(name))
    shutil.copytree(folder, destination, dirs_exist_ok=True)
    save_file(
        {key: value for key, value in stored.items() if value is not None}, destination / FILE
    )
    return destination


def with_nan(tensor):
    values = tensor.float()
    values.view(-1)[-1] = torch.nan
    return values.to(tensor.dtype)


@pytest.mark.parametrize("format", ["awq", "gptq_desc_act", "fp8_block", "fp8_tensor"])
def test_shards_that_cut_groups_hold_the_stored_weights_and_take_new_ones(format, monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 4096)
    first = quantised("llama", format)
    second = quantised("llama", format, seed=1)
    shards = Shards(first.folder, 3)
    torch.testing.assert_close(shards.down(), tensors(first.twin)[f"{DOWN}.weight"])
    shards.update(second.folder)
    torch.testing.assert_close(shards.down(), tensors(second.twin)[f"{DOWN}.weight"])
    shards.update(tensors(first.folder))
    torch.testing.assert_close(shards.down(), tensors(first.twin)[f"{DOWN}.weight"])


@pytest.mark.parametrize("format", ["gptq_desc_act", "fp8_tensor", "modelopt_nvfp4"])
def test_plain_weights_are_quantised_alike_under_every_sharding(format):
    new = {f"{DOWN}.weight": tensors(original("llama", seed=1))[f"{DOWN}.weight"]}
    whole = Shards(quantised("llama", format).folder)
    divided = Shards(quantised("llama", format).folder, 3)
    whole.update(new)
    divided.update(new)
    assert whole.down().equal(divided.down())
    error = (whole.down() - new[f"{DOWN}.weight"]).norm() / whole.down().norm()
    assert 0 < error < 0.15


@pytest.mark.parametrize("format", ["gptq_desc_act", "fp8_block", "fp8_block_128"])
def test_a_replica_that_starts_from_plain_weights_holds_what_the_others_do(format):
    first = quantised("llama", format).folder
    plain = original("llama", seed=1)
    running = Shards(first, 2)
    running.update(plain)
    assert running.down().equal(Shards(first, 2, source=plain).down())


def test_plain_tensors_do_not_depend_on_the_order_that_they_replace():
    first = quantised("llama", "gptq_desc_act").folder
    plain = {f"{DOWN}.weight": tensors(original("llama", seed=1))[f"{DOWN}.weight"]}
    running = Shards(first)
    running.update(tensors(quantised("llama", "gptq_desc_act", seed=1).folder))
    running.update(plain)
    replacement = Shards(first)
    replacement.update(plain)
    assert running.down().equal(replacement.down())


def test_a_checkpoint_that_a_new_replica_would_round_otherwise_is_refused(tmp_path):
    whole = quantised("llama", "awq").folder
    partly = quantised("llama", "awq", left_out="lm_head|down_proj").folder
    with pytest.raises(CheckpointError, match=rf"{DOWN}.*would hold it as \(plain"):
        Shards(whole).update(partly)
    silent = edited(partly, tmp_path, quantization_config={"quant_method": "awq", "group_size": 32})
    with pytest.raises(CheckpointError, match=rf"{DOWN}.*would hold it as \(uint4"):
        Shards(silent).update(original("llama", seed=1))


def test_quantising_on_load_takes_few_rows_at_a_time(monkeypatch):
    monkeypatch.setattr(sections, "_WEIGHTS_AT_ONCE", 1)
    whole = Shards(original("llama"), quantization="int4")
    matrices = whole.weights[0].ops.matrices
    assert all(matrix.format for matrix in matrices)
    assert max(matrix.longest_write for matrix in matrices) == 64
    assert whole.down().equal(Shards(original("llama"), 3, quantization="int4").down())


def test_projections_of_one_format_stay_fused_and_others_part():
    def count(**options):
        return len(
            Shards(quantised("llama", "fp8_tensor", **options).folder).weights[0].ops.matrices
        )

    assert count(left_out=r"lm_head|0\.self_attn\.k_proj") == count() + 2


def test_random_weights_take_the_declared_format_and_then_a_checkpoint():
    pair = quantised("llama", "gptq_desc_act")
    shards = Shards(pair.folder, 2, dummy=True)
    assert {each.format.code for each in shards.weights[0].ops.matrices if each.format} == {"uint4"}
    shards.update(pair.folder)
    torch.testing.assert_close(shards.down(), tensors(pair.twin)[f"{DOWN}.weight"])


@pytest.mark.parametrize(
    ("format", "part", "change", "message"),
    [
        ("fp8_block", "weight", with_nan, "weight holds NaN"),
        ("fp8_block", "weight_scale_inv", with_nan, "weight_scale_inv holds NaN"),
        ("fp8_block", "weight_scale_inv", lambda t: t[:1, :1].clone(), "scale_inv has shape"),
        ("fp8_block", "weight_scale_inv", lambda t: None, "weight is float8_e4m3fn"),
        ("awq", "qzeros", lambda t: None, "without its qzeros"),
        ("awq", "qweight", lambda t: t.float(), "qweight is float32"),
        ("gptq_desc_act", "g_idx", lambda t: t * 0, "g_idx does not make groups"),
        ("gptq_desc_act", "g_idx", lambda t: None, "without its g_idx"),
        ("gptq_desc_act", "bias", lambda t: torch.ones(4), "bias"),
        ("modelopt_nvfp4", "weight_scale", with_nan, "weight_scale holds NaN"),
        ("modelopt_nvfp4", "pre_quant_scale", lambda t: torch.ones(160), "pre_quant_scale"),
    ],
)
def test_a_broken_layer_is_refused_by_name_and_changes_nothing(
    tmp_path, format, part, change, message
):
    broken = changed(quantised("llama", format, seed=1).folder, tmp_path, f"{DOWN}.{part}", change)
    with pytest.raises(CheckpointError, match=f"{DOWN}.*{message}"):
        Shards(broken)
    shards = Shards(quantised("llama", format).folder)
    before = shards.down()
    for source in broken, tensors(broken):
        with pytest.raises(CheckpointError, match=f"{DOWN}.*{message}"):
            shards.update(source)
    assert shards.down().equal(before)


def test_gptqs_zeros_for_a_missing_bias_are_spare(tmp_path):
    pair = quantised("llama", "gptq_desc_act")
    folder = changed(pair.folder, tmp_path, f"{DOWN}.bias", lambda _: torch.zeros(4))
    torch.testing.assert_close(Shards(folder).down(), tensors(pair.twin)[f"{DOWN}.weight"])


def test_quantised_tensors_that_no_config_declares_are_refused(tmp_path):
    folder = edited(quantised("llama", "awq").folder, tmp_path, quantization_config=None)
    with pytest.raises(CheckpointError, match=r"\.qweight .* no config declares"):
        Shards(folder)


def test_an_order_that_the_model_has_no_room_for_is_refused():
    shards = Shards(quantised("llama", "gptq").folder)
    with pytest.raises(CheckpointError, match=r"act-order\), but the model holds it"):
        shards.update(quantised("llama", "gptq_desc_act").folder)


@pytest.mark.exhaustive
def test_a_transposed_layer_is_quantised_along_its_inputs(tmp_path):
    """GPT-2's `Conv1D` has [inputs, outputs], but GPTQ stores it as it does any other layer."""
    linear = changed(original("gpt2"), tmp_path / "linear", CONV, lambda t: t.T.contiguous())
    pair = convert(linear, "gptq", left_out=rf"^(?!{CONV.removesuffix('.weight')}$)")
    (held,) = [each for each in Shards(pair.folder).weights[0].ops.matrices if each.format]
    torch.testing.assert_close(held.values, tensors(pair.twin)[CONV])


def test_a_wide_mlp_is_divided_between_groups():
    part = Partition(1, 4, range(1), range(8), 8, is_quantised=True)
    assert part.columns(11008).start % 128 == part.columns(11008).stop % 128 == 0
    assert part.columns(160) == range(40, 80)
