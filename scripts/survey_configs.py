"""Says which config files of a folder Hocket understands, and why it refuses the others.

    python scripts/survey_configs.py FOLDER [--unquantised] [--model-impl transformers]

The folder holds `NAME_config.json` files, some with a `NAME_hf_quant_config.json` beside them.
No weights are needed. It exits with 1 if a config raises anything but `CheckpointError`.
"""

import argparse
import json
import shutil
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from hocket.models.describe import describe
from hocket.models.native.spec import ModelSpec
from hocket.models.weights.checkpoint import Checkpoint, CheckpointError

CONFIG = "config.json"
QUANT_CONFIG = "hf_quant_config.json"


def lay_out(file: Path, folder: Path, unquantised: bool) -> None:
    """Makes a checkpoint without weights in `folder`."""
    if unquantised:
        config = json.loads(file.read_bytes())
        for each in config, config.get("text_config") or {}:
            each.pop("quantization_config", None)
        (folder / CONFIG).write_text(json.dumps(config))
        return
    shutil.copy(file, folder / CONFIG)
    beside = file.with_name(file.name.removesuffix(CONFIG) + QUANT_CONFIG)
    if beside.exists():
        shutil.copy(beside, folder / QUANT_CONFIG)


def verdict(folder: Path, model_impl: str) -> tuple[str, str]:
    """The outcome, and its details."""
    checkpoint = Checkpoint.open(str(folder))
    try:
        info = describe(checkpoint, model_impl=model_impl, may_import_torch=True)
    except CheckpointError as error:
        return "refused", error.args[0].removeprefix(f"cannot run {checkpoint.name}: ")
    except Exception as error:
        return "crashed", repr(error)
    kinds = Counter(
        "window" if getattr(cache, "window", 0) else type(cache).__name__.lower()
        for cache in info.caches
    )
    caches = ", ".join(f"{count} {kind}" for kind, count in kinds.items())
    billions = sum(layer.parameters for layer in info.layers) / 1e9
    details = f"{info.model_type}: {billions:.1f}B in {info.num_layers} layers; caches: {caches}"
    if info.quantisation:
        details += f"; {info.quantisation.name}, {info.layer_bits:.2f} bits"
    return "native" if isinstance(info.spec, ModelSpec) else "hosted", details


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--unquantised", action="store_true", help="as if none were quantised")
    parser.add_argument("--model-impl", choices=["auto", "native", "transformers"], default="auto")
    arguments = parser.parse_args()

    counts: Counter[str] = Counter()
    for file in sorted(arguments.folder.glob(f"*{CONFIG}")):
        if file.name.endswith(QUANT_CONFIG):
            continue
        began = time.process_time()
        with tempfile.TemporaryDirectory() as folder:
            lay_out(file, Path(folder), arguments.unquantised)
            outcome, details = verdict(Path(folder), arguments.model_impl)
        seconds = time.process_time() - began
        counts[outcome] += 1
        name = file.name.removesuffix(f"_{CONFIG}")
        print(f"{outcome:<8}{seconds:5.1f} s  {name}: {details}", flush=True)
    understood = counts["native"] + counts["hosted"]
    print(
        f"{understood} of {counts.total()} understood ({counts['native']} native, "
        f"{counts['hosted']} hosted), {counts['refused']} refused, {counts['crashed']} crashed"
    )
    return 1 if counts["crashed"] else 0


if __name__ == "__main__":
    sys.exit(main())
