"""Loads a checkpoint as a user of transformers would, with none of Hocket's hooks.

Quantised weights are given to it dequantised, so it needs no format's library.
"""

import json
import shutil
from functools import partial
from typing import Any

import torch
import transformers

from hocket.check.dequantised import dequantised_tensors
from hocket.models.describe import KNOWN_AS
from hocket.models.hosted.spec import HostedSpec
from hocket.models.model import ModelInfo
from hocket.models.overrides import read_config
from hocket.models.weights.checkpoint import Checkpoint
from hocket.models.weights.code import without_code
from hocket.models.weights.formats.declared import without_declaration
from hocket.models.weights.names import layer_of
from hocket.models.weights.scratch import Scratch, naming_the_disk
from hocket.runtime.config import EngineConfig
from hocket.runtime.devices.cgroups import available_memory


class Original:
    def __init__(self, config: EngineConfig, checkpoint: Checkpoint, info: ModelInfo) -> None:
        self._checkpoint = checkpoint
        self._info = info
        # The checkpoint's code is the reference only where it is the code that Hocket runs.
        self._trust = isinstance(info.spec, HostedSpec) and info.spec.code is not None
        self._stored = without_declaration(read_config(checkpoint, config.hf_overrides))
        if not self._trust:
            self._stored = json.loads(json.dumps(self._stored), object_hook=without_code)
        model_type = self._stored["model_type"]
        self._stored["model_type"] = KNOWN_AS.get(model_type, model_type)
        self.has_experts = any(layer.has_experts for layer in info.layers)
        # Such products may round their inputs to 8 bits, unless they are in float32.
        quantisation = info.quantisation
        format = quantisation.format_of("", info.hidden_size) if quantisation else None
        self.rounds_inputs = format is not None and format.rounds_inputs

    def check_memory(self) -> None:
        """The reference holds the whole model in fp32. This blocks."""
        needed = 4 * self._without_weights().num_parameters()
        free = available_memory()
        if needed > free:
            raise ValueError(
                f"transformers needs {needed / 1e9:.1f} GB for {self._checkpoint.name} in fp32, "
                f"and the host has {free / 1e9:.1f} GB free; check a smaller model of the same "
                "family"
            )

    def load(self, dtype: str) -> Any:
        """This blocks."""
        transformers.logging.disable_progress_bar()
        if self._info.quantisation:
            empty = self._without_weights()
            config = empty.config
            tensors = dequantised_tensors(self._checkpoint, self._info)
            load = partial(type(empty).from_pretrained, None, state_dict=tensors)
        else:
            config = self._read_config()
            load = partial(
                self._auto_class(config).from_pretrained,
                self._checkpoint.name,
                revision=self._checkpoint.commit,
                trust_remote_code=self._trust,
            )
        model, loading = load(
            config=config,
            dtype=dtype,
            attn_implementation="eager",  # The others may leave out a soft cap or a sink.
            experts_implementation="eager",  # The others take only aligned sizes.
            output_loading_info=True,
        )
        # It would make them up at random, and every path would fail.
        if missing := [name for name in loading["missing_keys"] if layer_of(name) is not None]:
            raise ValueError(
                f"transformers does not find {min(missing)} in {self._checkpoint.name}, whose "
                "tensors have other names, so there is no reference to check against"
            )
        return model

    def _without_weights(self) -> Any:
        config = self._read_config()
        with torch.device("meta"):
            return self._auto_class(config).from_config(config, trust_remote_code=self._trust)

    def _read_config(self) -> Any:
        """From a file, since keywords do not reach every key: rope's are converted on reading."""
        with Scratch() as folder:
            with naming_the_disk():
                (folder / "config.json").write_text(json.dumps(self._stored))
            for file in self._checkpoint.files:
                if self._trust and file.endswith(".py") and "/" not in file:
                    shutil.copy(self._checkpoint.path(file), folder)
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=self._trust)
        config.name_or_path = self._checkpoint.name
        return config

    def _auto_class(self, config: Any) -> Any:
        """A multimodal checkpoint is loaded whole, unless it holds only its text model."""
        if "AutoModelForCausalLM" in self._stored.get("auto_map", {}):
            return transformers.AutoModelForCausalLM
        says_causal = any(name.endswith("ForCausalLM") for name in config.architectures or [])
        if says_causal and type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            return transformers.AutoModelForCausalLM
        if type(config) in transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING:
            return transformers.AutoModelForMultimodalLM
        return transformers.AutoModelForCausalLM
