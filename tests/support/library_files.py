"""Matrices that the formats' own libraries quantised. scripts/quantised_fixtures.py writes them."""

import functools
import hashlib
import json
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import load_file

from tests.support.quantised import assemble, original

FOLDER = Path(__file__).with_name("library_files")
KEPT_FORMATS = sorted(file.stem for file in FOLDER.glob("*.safetensors"))


def source():
    return original("llama", num_hidden_layers=1, intermediate_size=96, head_dim=16)


def path(format):
    return FOLDER / f"{format}.safetensors"


def digest(weight):
    without_negative_zeros = weight.float() + 0.0
    return hashlib.sha256(without_negative_zeros.contiguous().numpy()).hexdigest()[:16]


def noted(format, key):
    """The library's `declarations` by file, or the `digests` of its dequantised matrices."""
    with safe_open(path(format), "pt") as file:
        return json.loads(file.metadata()[key])


@functools.cache
def from_library(format):
    """A whole checkpoint around the library's matrices, and its twin."""
    return assemble(source(), format, load_file(path(format)), noted(format, "declarations"))
