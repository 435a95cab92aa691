"""Batch jobs run through the command, and a checkpoint whose bytes never change."""

import json
import struct

import fsspec
import numpy as np

from hocket.cli.main import main

LOCAL = ["--executor", "local", "--device", "cpu", "--max-num-seqs", "4"]


def row(name, url="/v1/completions", **body):
    body = body or {"prompt": f"naïve {name}", "temperature": 0, "max_tokens": 6}
    return json.dumps(
        {"custom_id": name, "method": "POST", "url": url, "body": body}, ensure_ascii=False
    )


def rows(count):
    return "".join(row(f"r{index}") + "\n" for index in range(count))


class Job:
    def __init__(self, model, folder, capsys):
        self.model, self.capsys = model, capsys
        self.input, self.output = folder / "in.jsonl", folder / "out" / "out.jsonl"

    def arguments(self):
        return ["batch", self.model, "-i", str(self.input), "-o", str(self.output), *LOCAL]

    def run(self, content=None, flags=()):
        if content is not None:
            self.input.write_bytes(content.encode() if isinstance(content, str) else content)
        status = main([*self.arguments(), *flags])
        self.out, self.err = self.capsys.readouterr()
        return status

    def results(self):
        store, path = fsspec.url_to_fs(str(self.output))
        with store.open(path) as file:
            found = [json.loads(line) for line in file]
        return sorted(found, key=lambda result: int(result["id"].rpartition("_")[2]))

    def texts(self):
        return [
            (r["id"], r["custom_id"], r["response"]["body"]["choices"][0]["text"])
            for r in self.results()
        ]


def fixed_checkpoint(folder):
    """Its 5 MB of weights are more than format 1 hashed. It depends on no library's version."""
    folder.mkdir()
    config = {
        "model_type": "llama",
        "vocab_size": 40_000,
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "tie_word_embeddings": True,
    }
    (folder / "config.json").write_text(json.dumps(config))
    shapes = {"model.embed_tokens.weight": [40_000, 32], "model.norm.weight": [32]}
    for norm in "input_layernorm", "post_attention_layernorm":
        shapes[f"model.layers.0.{norm}.weight"] = [32]
    for part, names in {"self_attn": "qkvo", "mlp": ["gate", "up", "down"]}.items():
        shapes |= {f"model.layers.0.{part}.{name}_proj.weight": [32, 32] for name in names}
    header = {}
    data = b""
    for name, shape in shapes.items():
        values = ((np.arange(np.prod(shape)) * 37 % 251 - 125) / 256).astype("<f4").tobytes()
        offsets = [len(data), len(data) + len(values)]
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": offsets}
        data += values
    head = json.dumps(header).encode().ljust(2048)
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(head)) + head + data)
    return folder
