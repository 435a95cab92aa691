"""Ways to change a checkpoint's weights file."""

import os
from pathlib import Path

from safetensors.torch import load_file, save_file

FILE = "model.safetensors"


def with_tensors(folder, change):
    tensors = load_file(Path(folder, FILE))
    change(tensors)
    Path(folder, FILE).unlink()
    save_file(tensors, Path(folder, FILE), {"format": "pt"})
    return folder


def overwrite_half(folder, source):
    """In place, keeping the size and the mtime."""
    path = Path(folder, FILE)
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(before.st_size // 2)
        file.write(Path(source, FILE).read_bytes()[before.st_size // 2 :])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def rename_over(folder, source):
    Path(folder, "next").write_bytes(Path(source, FILE).read_bytes())
    Path(folder, "next").replace(Path(folder, FILE))


def truncate(folder, source):
    os.truncate(Path(folder, FILE), 100)
