"""A checkpoint of a type that only its own code defines: a Llama whose activation is GELU."""

from pathlib import Path

from tests.support.checkpoints import edited

_CODE = """
from pathlib import Path

import transformers

Path({mark!r}).touch()


class OwnConfig(transformers.LlamaConfig):
    model_type = "own_llama"


class OwnForCausalLM(transformers.LlamaForCausalLM):
    config_class = OwnConfig

    def __init__(self, config):
        config.hidden_act = "gelu"
        super().__init__(config)
"""


def checkpoint(llama, parent):
    folder = edited(
        llama,
        parent / "own",
        model_type="own_llama",
        architectures=["OwnForCausalLM"],
        auto_map={"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"},
    )
    Path(folder, "own.py").write_text(_CODE.format(mark=str(parent / "has run")))
    return folder


def has_run(parent):
    return (parent / "has run").exists()
