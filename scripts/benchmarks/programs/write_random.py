"""Writes a bf16 checkpoint of random weights: write_random.py CONFIG_AS_JSON TARGET"""

import json
import sys

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from hocket.bench.workloads import write_tokenizer

if __name__ == "__main__":
    config = AutoConfig.for_model(**json.loads(sys.argv[1]))
    target = sys.argv[2]
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(target)
    write_tokenizer(target, config.vocab_size)
