"""Compiles Triton kernels for a card in place of running them, and says what each needs.

As a program, it is given cases as JSON, and prints a line for each kernel that they launch.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from hocket.models.batch import Batch, Cache, PromptRun
from hocket.models.formats import Format
from hocket.models.kernels.cuda.cards import Card
from hocket.models.kernels.cuda.flash_plan import plan_calls
from hocket.models.kernels.cuda.gather import gather
from hocket.models.kernels.cuda.ops import CudaOps
from hocket.models.kernels.experts import ExpertActivation, Routing
from hocket.models.kernels.ops import GELU_TANH, Attending, Choosing, Rotation
from hocket.models.kernels.sampling import Draws, SlotSettings

OPTIONS = ["num_warps", "num_stages", "maxnreg", "enable_fp_fusion"]
compiled = {}


def compile_for(arch, kernel, *args, grid, warmup, **kwargs):
    """Takes the arguments of `JITFunction.run`."""
    assert all(isinstance(size, int) and size > 0 for size in grid)
    options = {name: kwargs.pop(name) for name in OPTIONS if name in kwargs}
    given = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
    constants = {
        p.name: given[p.name] for p in kernel.params if p.is_constexpr or given[p.name] is None
    }
    signature = {
        n: "constexpr" if n in constants else mangle_type(given[n]) for n in kernel.arg_names
    }
    if kernel.__name__ == "fused_lines":
        return compile_generated(arch, kernel, given, signature, constants, options)
    tensors = {
        i: given[n] for i, n in enumerate(kernel.arg_names) if isinstance(given[n], torch.Tensor)
    }
    strided = any(name.endswith("_STRIDE") for name in kernel.arg_names)
    for index, tensor in tensors.items():
        has_strides = kernel.__name__ == "fixed_product" and kernel.arg_names[index] == "weight"
        assert tensor.is_contiguous() or has_strides or (strided and tensor[0].is_contiguous())
    tensors = {
        i: each
        for i, each in tensors.items()
        if not kernel.params[i].do_not_specialize_on_alignment
    }
    assert all(each.storage_offset() * each.itemsize % 16 == 0 for each in tensors.values())
    key = f"{kernel.__name__} {arch} {signature} {constants} {options}"
    if key not in compiled:
        aligned = {(index,): [["tt.divisibility", 16]] for index in tensors}
        source = ASTSource(kernel, signature, constants, aligned)
        compiled[key] = triton.compile(source, GPUTarget("cuda", arch, 32), options)
    return compiled[key]


def compile_generated(arch, kernel, given, signature, constants, options):
    """Its sizes and alignments vary, so it is specialised on them as Triton's own launch would."""
    aligned = {}
    for index, parameter in enumerate(kernel.params):
        value = given[parameter.name]
        if parameter.is_constexpr or parameter.do_not_specialize or isinstance(value, float):
            continue
        if torch.is_tensor(value):
            value = value.storage_offset() * value.itemsize
        elif value == 1:
            constants[parameter.name] = 1
            signature[parameter.name] = "constexpr"
        if value % 16 == 0:
            aligned[index,] = [["tt.divisibility", 16]]
    key = f"{kernel.src} {arch} {signature} {constants} {list(aligned)} {options}"
    if key not in compiled:
        source = ASTSource(kernel, signature, constants, aligned)
        compiled[key] = triton.compile(source, GPUTarget("cuda", arch, 32), options)
    return compiled[key]


def needs(binary):
    """Registers that spill go to the stack, which these kernels have no other use for."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.check_output(command, text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    shared = binary.metadata.shared
    return {"kernel": binary.name, "shared": shared, "registers": registers, "spilled": stack}


def waits_in_loop(binary):
    """Instructions of the first loop that read global memory directly, or write shared memory."""
    loop = re.search(
        r"(\$L__BB\w+):[^\n]*Loop Header.*?bra(?:\.uni)?\s+\1;", binary.asm["ptx"], re.S
    )
    return len(re.findall(r"ld\.global|st\.shared|stmatrix", loop[0])) if loop else None


def empty(ops, *shape, dtype=None):
    return torch.empty(shape, device="meta", dtype=dtype or ops.dtype)


def instructions(binary):
    """What decides the order of a product's sums: the instructions, and the inputs that each takes.

    A `wgmma` is named without its count of columns. kWidth is how threads take turns at the inputs.
    """
    names = re.findall(r"\b(?:wgmma\.mma_async|mma)\.sync\S*", binary.asm["ptx"])
    found = {re.sub(r"m64n\d+", "m64", name) for name in names}
    return sorted(found | set(re.findall(r"kWidth = \d+", binary.asm["ttgir"])))


def batch(ops, pool, parts, kv_heads, dim):
    rows = empty(ops, 8, dtype=torch.int64)
    table = empty(ops, 2, 2048, dtype=torch.int32)
    kv = ops.kv_pool((1, parts, 2, kv_heads), dim, getattr(torch, pool) if pool else ops.dtype)
    return Batch(rows, rows, rows, rows, rows, rows.view(-1, 2), {0: Cache(kv[0], table)})


def attention(ops, dim, group, pool=None):
    rotation = Rotation(empty(ops, 8, dim, dtype=torch.float32), empty(ops, 2, dim), 1e-6)
    scales = empty(ops, 2, 2, dim, dtype=torch.float32) if pool else None
    qkv = empty(ops, 8, 2 * (group + 2) * dim)
    step = batch(ops, pool, 2, 2, dim)
    queries = ops.rotate_store(qkv, rotation, step, 0, scales)
    ops.attend(queries, step, 0, Attending(0.1), scales)


def hosted(ops, dim, group, features, pool=None):
    """`features` names any of `Attending`'s fields."""
    scales = empty(ops, 2, 2, dim, dtype=torch.float32) if pool else None
    step = batch(ops, pool, 2, 2, dim)
    keys = empty(ops, 8, 2, dim)
    ops.store(keys, keys, step, 0, scales)
    sinks = empty(ops, 2 * group, dtype=torch.float32)
    choices = {"window": 1000, "chunked": True, "soft_cap": 50.0, "sinks": sinks}
    choices |= dict.fromkeys(["firsts", "stops"], step.positions)
    choices["distance_bias"] = empty(ops, 2 * group, 257, dtype=torch.float32)
    attending = Attending(0.1, **{name: choices[name] for name in features.split()})
    ops.attend(empty(ops, 8, 2 * group, dim), step, 0, attending, scales)


def recurrent(ops, ring, width, channels, scan=None):
    """`scan` is groups, heads, key_dim, value_dim, a head's decays, and whether it has a beta."""
    rows = empty(ops, 8, dtype=torch.int64)
    state = Cache(empty(ops, 2, 1, 16, dtype=torch.float32), empty(ops, 2, ring, dtype=torch.int32))
    step = Batch(rows, rows, rows, rows, rows, rows.view(-1, 2), {0: state})
    weight = empty(ops, channels, width)
    given = empty(ops, 8, channels), weight, empty(ops, channels), True, step, 0
    ops.recurrences.convolve(*given)
    ops.recurrences.convolve(*given, empty(ops, channels // 2, dtype=torch.int64))
    if scan:
        groups, heads, key_dim, value_dim, decays, delta = scan
        keys = empty(ops, 8, groups, key_dim, dtype=torch.float32 if delta else None)
        values = empty(ops, 8, heads, value_dim, dtype=None if delta else torch.float32)
        log_decay = empty(ops, 8, heads, decays, dtype=torch.float32)
        beta = empty(ops, 8, heads) if delta else None
        ops.recurrences.scan(keys, keys, values, log_decay, beta, step, 0)


def fused(ops, hidden, dim):
    """Gemma's norms around a residual, a head's norm and rope, and a delta net's gates."""
    from hocket.models.hosted.fusion import Fusion
    from hocket.models.hosted.ropes import Turn

    x, y = empty(ops, 2, 8, hidden)
    heads = empty(ops, 8, 4, 2 * dim)[..., :dim]
    gain = empty(ops, hidden, dtype=torch.float32)
    angles = empty(ops, 8, dim // 4)
    with Fusion(ops.device) as fusion:
        total = y + fusion.rms_norm(x, gain, 1e-6)
        normed = fusion.rms_norm(total, gain, 1e-6)
        turned = fusion.rotate(fusion.rms_norm(heads, gain[:dim], 1e-6), angles, angles, Turn())
        decay = -angles[0].float().exp() * torch.nn.functional.softplus(angles.float())
        gated = torch.nn.functional.gelu(angles).clamp(max=7) * angles.sigmoid()
        with fusion.paused(normed, turned, decay, gated):
            pass


def latent(ops, rank, pool=None):
    dim = rank + 64
    queries = empty(ops, 8, 32, dim)
    ops.latent_attention(queries, empty(ops, 8, dim), rank, 0.1, batch(ops, pool, 1, 1, dim), 0)


def gathered(ops, parts, dim, pool=None):
    scales = empty(ops, parts, 2, dim, dtype=torch.float32) if pool else None
    with patch.object(torch.Tensor, "pin_memory", torch.Tensor.clone):
        plan = plan_calls([PromptRun(0, 7, 0, 3)], 8, 8, 0, ops.device)
    gather(batch(ops, pool, parts, 2, dim).caches[0], scales, ops.dtype, plan.first)


def sparse(ops, dim, group, width, pool=None):
    step = batch(ops, pool, 2, 2, dim)
    step.caches[1] = Cache(ops.label_pool((1, 1, 2, 2), width)[0], step.caches[0].table)
    step = replace(step, prompt_lengths=step.slots)
    ops.store_labels(empty(ops, 8, 2, width), step, 1)
    choosing = Choosing(256, 4, 64, replies_only=True)
    chosen = ops.choose(empty(ops, 8, 2 * group, width), None, step, 1, choosing)
    scales = empty(ops, 2, 2, dim, dtype=torch.float32) if pool else None
    ops.attend(empty(ops, 8, 2 * group, dim), step, 0, Attending(0.1), scales, chosen)


def indexed(ops, index_heads, pool=None):
    step = batch(ops, pool, 1, 1, 576)
    step.caches[1] = Cache(ops.label_pool((1, 1, 2, 1), 128)[0], step.caches[0].table)
    gates = empty(ops, 8, index_heads, dtype=torch.float32)
    chosen = ops.choose(empty(ops, 8, index_heads, 128), gates, step, 1, Choosing(2048))
    ops.latent_attention(empty(ops, 8, 32, 576), empty(ops, 8, 576), 512, 0.1, step, 0, chosen)


def others(ops, hidden):
    x = empty(ops, 8, hidden)
    ops.add_norm(x, x, x[0], 1e-6)
    ops.rms_norm(x, empty(ops, hidden, dtype=torch.float32), 1e-6)
    ops.gate(x)
    ops.gate(x, GELU_TANH)
    ops.rotate(empty(ops, 8, 4, 256), x[:, :64], x[:, :64])


def sampling(ops, vocab, outputs):
    rows = empty(ops, 8, dtype=torch.int64)
    draws = Draws(rows, rows, empty(ops, 2, len(SlotSettings()), dtype=torch.float64), vocab)
    logits = empty(ops, 8, outputs, dtype=torch.float32)
    ops.penalise(logits, draws, empty(ops, 2, 131_072, dtype=torch.int32))
    ops.sample(logits, draws, cuts=True)


def quantised(ops, format, outputs, inputs):
    """`format` has the fields of a `Format`. One product compiles those of every other size."""
    matrix = ops.matrix(outputs, inputs, Format(**format))
    matrix.multiply(empty(ops, 8, inputs), empty(ops, outputs))
    matrix.rows(empty(ops, 16, dtype=torch.int64))


def experts(ops, count, hidden, width, routing, activation, format=None, has_bias=False):
    """The dictionaries have the fields of a `Routing`, an `ExpertActivation` and a `Format`."""
    activation = ExpertActivation(**activation)
    format = format and Format(**format)
    outputs = 2 * width if activation.gated else width
    x = empty(ops, 16, hidden)
    router = empty(ops, count, hidden, dtype=torch.float32)
    correction = empty(ops, count, dtype=torch.float32)
    chosen, shares = ops.experts.route(x, router, Routing(**routing), correction=correction)
    pairs = ops.experts.dispatch(chosen, range(count), count, empty(ops, 16, dtype=torch.int64))
    up_bias, down_bias = (empty(ops, count, n) if has_bias else None for n in (outputs, hidden))
    up = ops.stack(count, outputs, hidden, format)
    inner = ops.experts.multiply(up, x, pairs, up_bias, activation)
    down = ops.stack(count, hidden, width, format)
    ops.experts.multiply(down, inner, pairs, down_bias, shares=shares)
    ops.experts.activate(empty(ops, 16, outputs), activation)


def dense(ops, outputs, inputs):
    ops.matrix(outputs, inputs).multiply(empty(ops, 8, inputs), empty(ops, outputs))


def by_head(ops, inputs, outputs):
    ops.products(empty(ops, 4, 8, inputs), empty(ops, 4, inputs, outputs))


def sums(ops, *widths):
    for width in widths:
        ops.row_sums(empty(ops, 8, width))
    ops.log_softmax(empty(ops, 8, widths[-1], dtype=torch.float32))


def adapters(ops, widths, inputs, rank):
    pairs = empty(ops, 8, dtype=torch.int64)
    low_rank = ops.low_rank(8, widths, inputs, rank)
    low_rank.add(empty(ops, 8, sum(widths)), empty(ops, 8, inputs), pairs)


def report(case):
    """An operation's name may begin with "fixed ", for `batch_invariant`."""
    arch, dtype, name, *sizes = case
    operation = name.removeprefix("fixed ")
    ops = CudaOps(torch.device("meta"), getattr(torch, dtype), batch_invariant=operation != name)
    ops.card = Card(divmod(arch, 10))

    def run(*args, **kwargs):
        binary = compile_for(arch, *args, **kwargs)
        found = needs(binary) | {"waits_in_loop": waits_in_loop(binary)}
        found["instructions"] = instructions(binary)
        print(json.dumps({"case": case} | found), flush=True)

    with patch.object(JITFunction, "run", run):
        globals()[operation](ops, *sizes)


if __name__ == "__main__":
    for each in json.loads(sys.argv[1]):
        report(each)
