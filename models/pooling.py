"""Which of a prompt's hidden states make its embedding, as sentence-transformers records it."""

from hocket.models.checkpoint import Checkpoint

_ROWS = {"lasttoken": slice(-1, None), "mean": slice(None), "cls": slice(1)}
_PLAIN_MODULES = ("Transformer", "Pooling", "Normalize")


def read_pooling(checkpoint: Checkpoint) -> slice | str:
    """The positions to add up, or else the name of what is not implemented."""
    folder = "1_Pooling"
    for module in checkpoint.settings("modules.json", list):
        kind = module["type"].rpartition(".")[2]
        if kind not in _PLAIN_MODULES:
            return f"module {kind}"
        folder = module["path"] if kind == "Pooling" else folder
    stored = checkpoint.settings(f"{folder}/config.json")
    flags = [key for key, on in stored.items() if key.startswith("pooling_mode_") and on]
    modes = [
        key.removeprefix("pooling_mode_").removesuffix("_tokens").removesuffix("_token")
        for key in flags
    ]
    mode = "+".join(modes) or str(stored.get("pooling_mode", "lasttoken"))
    return _ROWS.get(mode, f"pooling {mode}")
