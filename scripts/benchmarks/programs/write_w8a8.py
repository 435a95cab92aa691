"""Writes a model as a W8A8 checkpoint of compressed-tensors: write_w8a8.py FOLDER TARGET

Weights are rounded to the nearest int8, with a scale for each channel. Activations are scaled for
each token as they come, so nothing is calibrated. Run it in an environment that has the library.
"""

import sys

import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams
from transformers import AutoModelForCausalLM, AutoTokenizer


@torch.no_grad()
def main(folder: str, target: str) -> None:
    model = AutoModelForCausalLM.from_pretrained(folder)
    config = QuantizationConfig(config_groups={"W8A8": ["Linear"]}, ignore=["lm_head"])
    apply_quantization_config(model, config)
    for module in model.modules():
        if scheme := getattr(module, "quantization_scheme", None):
            least, most = module.weight.aminmax(dim=1, keepdim=True)
            scale, _ = calculate_qparams(least, most, scheme.weights)
            module.weight_scale.copy_(scale)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(target)
    compressor.update_config(target)
    AutoTokenizer.from_pretrained(folder).save_pretrained(target)


if __name__ == "__main__":
    main(*sys.argv[1:])
