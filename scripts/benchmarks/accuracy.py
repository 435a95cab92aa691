"""How far Hocket, and its peers, are from transformers in fp32 on real text.

The text is Python's help topics, in passages of 512 tokens. Unquantised, the peer is transformers
in bf16. Quantised, it is llama.cpp, which scores only the second half of a passage, so all do then.
The errors are of the logprobs of the text's own tokens, and ± is a standard error.
"""

import argparse
import math
import struct
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
import transformers
import uvloop
from torch import Tensor

from benchmarks.harness import checkpoints, launches, options
from benchmarks.harness.tables import print_header, print_row
from hocket import Engine, EngineConfig, SamplingParams
from hocket.models.formats import format_for
from hocket.runtime.execution import scoring

PASSAGE = 512
# llama-perplexity stores a logit that is further than this below the best as if it were not.
LLAMA_FLOOR = 16


class Text(NamedTuple):
    text: str
    passages: Tensor  # [passages, PASSAGE] of tokens
    as_llama_cpp: bool  # whether every run is scored as llama-perplexity scores

    @property
    def first(self) -> int:
        """The position in each passage whose prediction is the first that counts."""
        return PASSAGE // 2 if self.as_llama_cpp else 0


class Run(NamedTuple):
    label: str
    bits: float | None  # for each weight, if quantised
    logprobs: Tensor  # [predictions, vocab]


def read_text(name: str, passages: int, as_llama_cpp: bool) -> Text:
    text = " ".join(topics.values())[:200_000]
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, verbose=False)["input_ids"]
    return Text(text, torch.tensor(ids[: passages * PASSAGE]).view(-1, PASSAGE), as_llama_cpp)


@torch.inference_mode()
def by_transformers(name: str, dtype: torch.dtype, text: Text) -> Tensor:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    counted = torch.arange(text.first, PASSAGE - 1)
    logits = [model(ids[None], logits_to_keep=counted).logits[0] for ids in text.passages]
    return torch.cat(logits).float().log_softmax(1)


async def by_hocket(name: str, quantization: str | None, text: Text) -> Tensor:
    """A request gets only the likeliest tokens, so whole rows are kept as they are ranked."""
    params = SamplingParams(max_tokens=1, prompt_logprobs=1)
    rank = scoring.rank
    blocks = []

    def keep(ops: Any, logprobs: Tensor, *rest: Any) -> Any:
        blocks.append(logprobs.to("cpu", copy=True))
        return rank(ops, logprobs, *rest)

    passages = []
    config = EngineConfig(name, executor="local", quantization=quantization, max_model_len=1024)
    with patch.object(scoring, "rank", keep):
        async with Engine(config) as engine:
            for ids in text.passages.tolist():
                blocks.clear()  # also of the warm-up's
                await engine.complete([ids], params)
                passages.append(torch.cat(blocks)[text.first :])
    return torch.cat(passages)


def by_llama_cpp(source: Path, gguf: Path, text: Text) -> Tensor:
    with tempfile.TemporaryDirectory() as scratch:
        text_file = Path(scratch, "text")
        text_file.write_text(text.text)
        logits_file = Path(scratch, "logits")
        command = [launches.llama_tool(source, "llama-perplexity"), "--offline", "--no-escape"]
        command += ["-m", str(gguf), "-f", str(text_file), "--kl-divergence-base", str(logits_file)]
        command += ["-c", str(PASSAGE), "--chunks", str(len(text.passages))]
        command += ["-t", str(torch.get_num_threads()), "--no-warmup"]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"llama-perplexity failed:\n{done.stderr[-4000:]}")
        return read_llama_logprobs(logits_file, text)


def read_llama_logprobs(path: Path, text: Text) -> Tensor:
    """After the tokens, each prediction has a step, a least logprob, and 16-bit counts of steps."""
    header = struct.Struct("8s3i")
    with path.open("rb") as file:
        _, _, vocab, _ = header.unpack(file.read(header.size))
        tokens = np.fromfile(file, np.int32, text.passages.numel())
        if tokens.tolist() != text.passages.flatten().tolist():
            sys.exit("llama.cpp splits the text into other tokens than transformers does")
        row = np.dtype([("step", "f4"), ("least", "f4"), ("steps", "u2", vocab + vocab % 2)])
        rows = np.fromfile(file, row)
    return torch.from_numpy(
        rows["steps"][:, :vocab] * rows["step"][:, None] + rows["least"][:, None]
    )


def hocket_bits(shapes: dict[str, list[int]], quantization: str) -> float:
    """For each weight of a model like Llama. Vectors, and the scales of columns, count as fp32."""
    bits = 0.0
    for name, shape in shapes.items():
        inputs = shape[-1]
        bits += 32 * inputs
        if len(shape) > 1:
            format = format_for(quantization, inputs, "embed" in name or "lm_head" in name)
            padded = inputs + -inputs % format.group
            bits += format.bits * math.prod(shape[:-1]) * padded
    return bits / sum(map(math.prod, shapes.values()))


def gguf_bits(source: Path, path: Path) -> float:
    """For each weight. The file's tokenizer does not count."""
    sys.path.append(str(source / "gguf-py"))
    from gguf import GGUFReader

    tensors = GGUFReader(path).tensors
    return 8 * sum(each.n_bytes for each in tensors) / sum(each.n_elements for each in tensors)


def runs(arguments: argparse.Namespace, text: Text) -> Iterator[Run]:
    name = arguments.model
    if not arguments.quantization:
        yield Run("transformers, bf16", None, by_transformers(name, torch.bfloat16, text))
        yield Run("Hocket", None, uvloop.run(by_hocket(name, None, text)))
    for quantization in arguments.quantization:
        bits = hocket_bits(checkpoints.stored_shapes(name), quantization)
        yield Run(f"Hocket, {quantization}", bits, uvloop.run(by_hocket(name, quantization, text)))
        source = arguments.llama_cpp
        kind = checkpoints.GGUF_PEERS.get(quantization)
        if source and kind:
            gguf = checkpoints.gguf(source, name, kind)
            yield Run(
                f"llama.cpp, {kind}", gguf_bits(source, gguf), by_llama_cpp(source, gguf, text)
            )


def floored(logprobs: Tensor) -> Tensor:
    """What llama.cpp's file would hold of them."""
    return logprobs.maximum(logprobs.amax(1, keepdim=True) - LLAMA_FLOOR).log_softmax(1)


def compare(logprobs: Tensor, exact: Tensor, tokens: Tensor) -> Tensor:
    """For each prediction: KL divergence, same likeliest token, the token's logprob, its error."""
    divergences = (exact.exp() * (exact - logprobs)).sum(1)
    same = logprobs.argmax(1) == exact.argmax(1)
    index = torch.arange(len(tokens)), tokens
    return torch.stack([divergences, same, logprobs[index], (logprobs[index] - exact[index]).abs()])


def report(run: Run, exact: Tensor, text: Text) -> None:
    tokens = text.passages[:, text.first + 1 :]
    by_passage = (*tokens.shape, -1)
    ours = run.logprobs[:, : exact.shape[1]].view(by_passage)
    theirs = exact.view(by_passage)
    if text.as_llama_cpp:
        compared = map(compare, map(floored, ours), map(floored, theirs), tokens)
    else:
        compared = map(compare, ours, theirs, tokens)
    divergences, same, logprobs, errors = torch.cat(list(compared), 1)
    print_row(
        run.label,
        "" if run.bits is None else f"{run.bits:.3f}",
        f"{divergences.mean():.3g} ± {divergences.std() / len(divergences) ** 0.5:.1g}",
        f"{errors.mean():.2g}",
        f"{errors.max():.2g}",
        f"{same.mean():.1%}",
        f"{(-logprobs.mean()).exp():.3f}",
    )


def add_options(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    parser.add_argument("--passages", type=int, default=8, help=f"of {PASSAGE} tokens each")
    parser.add_argument("--quantization", nargs="+", choices=["int8", "int4", "fp8"], default=[])
    options.add_peers(parser, "llama-cpp")


def run(arguments: argparse.Namespace) -> None:
    if arguments.llama_cpp and not arguments.quantization:
        sys.exit("--llama-cpp compares quantised weights, so it needs --quantization")
    text = read_text(arguments.model, arguments.passages, bool(arguments.llama_cpp))
    exact = by_transformers(arguments.model, torch.float32, text)
    figures = ["Bits a weight", "KL divergence", "Mean error", "Worst error"]
    print_header([""], [*figures, "Same likeliest token", "Perplexity"])
    report(Run("transformers, fp32", None, exact), exact, text)
    for each in runs(arguments, text):
        report(each, exact, text)
