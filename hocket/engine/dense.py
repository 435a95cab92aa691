"""sentence-transformers' `Dense` module, which acts on one pooled vector, here on the host."""

import math
from collections.abc import Callable

import msgspec
import numpy as np
import safetensors

from hocket.models.weights.checkpoint import Checkpoint, CheckpointError

WEIGHTS = "model.safetensors"
_ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "GELU": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "Identity": lambda x: x,
    "ReLU": lambda x: np.maximum(x, 0),
    "Sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
    "Tanh": np.tanh,
}
_POOLED = "sentence_embedding"


class _Config(msgspec.Struct):
    in_features: int
    out_features: int
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"
    use_residual: bool = False
    module_input_name: str = _POOLED
    module_output_name: str | None = None


class Dense:
    def __init__(self, checkpoint: Checkpoint, folder: str, inputs: int | None) -> None:
        """`NotImplementedError` names what is not supported. `inputs` is the vector's size."""
        config = msgspec.convert(checkpoint.settings(f"{folder}/config.json"), _Config)
        if (config.module_input_name, config.module_output_name or _POOLED) != (_POOLED, _POOLED):
            raise NotImplementedError(f"module Dense on {config.module_input_name}")
        if inputs not in (None, config.in_features):
            raise msgspec.ValidationError(
                f"{folder} takes {config.in_features} values, not {inputs}"
            )
        self.file = f"{folder}/{WEIGHTS}"
        if self.file not in checkpoint.files:
            raise NotImplementedError(f"module Dense without {self.file}")
        self.outputs = config.out_features
        self.content = checkpoint.path(self.file).read_bytes()
        with checkpoint.naming_the_file(self.file):
            stored = dict(safetensors.deserialize(self.content))

        def tensor(name: str, *shape: int) -> np.ndarray:
            if name not in stored or tuple(stored[name]["shape"]) != shape:
                raise CheckpointError(f"{self.file} of {checkpoint.name} lacks {name} of {shape}")
            return _floats(stored[name]["dtype"], stored[name]["data"]).reshape(shape)

        sides = config.out_features, config.in_features
        self._activation = activation_of(config.activation_function)
        self._weight = tensor("linear.weight", *sides)
        self._bias = tensor("linear.bias", sides[0]) if config.bias else 0
        self._adds_input = config.use_residual
        projects = config.use_residual and sides[0] != sides[1]
        self._residual = tensor("residual.weight", *sides) if projects else None

    def __call__(self, x: np.ndarray) -> np.ndarray:
        y = self._activation(_times(self._weight, x) + self._bias)
        if self._residual is not None:
            return y + _times(self._residual, x)
        return y + x if self._adds_input else y


def activation_of(name: str) -> Callable[[np.ndarray], np.ndarray]:
    """By the path of torch's class."""
    short = str(name).rpartition(".")[2]
    if not str(name).startswith("torch.") or short not in _ACTIVATIONS:
        raise NotImplementedError(f"activation {name}")
    return _ACTIVATIONS[short]


def _times(matrix: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Not by BLAS, whose threads would go on spinning on the shards' cores."""
    return np.einsum("oi,i->o", matrix, x.astype(np.float32))


def _floats(dtype: str, data: bytes) -> np.ndarray:
    if dtype == "BF16":  # NumPy has none. It is the top half of an fp32.
        return (np.frombuffer(data, np.uint16).astype(np.uint32) << 16).view(np.float32)
    if dtype not in ("F16", "F32"):
        raise NotImplementedError(f"module Dense in {dtype}")
    return np.frombuffer(data, np.float16 if dtype == "F16" else np.float32).astype(np.float32)
