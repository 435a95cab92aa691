"""How to launch Hocket, and each peer at its best on this CPU."""

import ctypes.util
import json
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[3]
PROGRAMS = ROOT / "scripts/benchmarks/programs"
CORES = sorted(os.sched_getaffinity(0))
HAS_BF16 = "avx512_bf16" in Path("/proc/cpuinfo").read_text()

VLLM_DTYPE = "bfloat16" if HAS_BF16 else "float32"
VLLM_KV_GIB = 2
GGUF_DTYPE = "bf16" if HAS_BF16 else "f16"


class Launch(NamedTuple):
    command: list[str]
    environment: dict[str, str]


def program(module: str, *arguments: str, checkout: Path = ROOT) -> Launch:
    """It runs in `checkout`, since Python and Ray's workers import from the current folder."""
    command = ["env", "--chdir", str(checkout), sys.executable, "-m", module, *arguments]
    return Launch(command, {"PYTHONPATH": f"{checkout}:{ROOT / 'scripts'}"})


def hocket(
    settings: dict[str, Any],
    flags: Sequence[str] = (),
    checkout: Path = ROOT,
    command: str = "serve",
) -> Launch:
    return program("hocket", command, *as_arguments(settings), *flags, checkout=checkout)


def as_arguments(settings: dict[str, Any]) -> list[str]:
    """An engine's settings on the command line."""
    model = settings["model"]
    arguments = [os.path.abspath(model) if os.path.isdir(model) else model]
    for name, value in settings.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            arguments.append(f"--{flag}" if value else f"--no-{flag}")
        elif name != "model" and value is not None:
            arguments.append(f"--{flag}={value if isinstance(value, str) else json.dumps(value)}")
    return arguments


def vllm(
    venv: Path, model: str, context: int, dtype: str = VLLM_DTYPE, flags: Sequence[str] = ()
) -> Launch:
    """With no logs."""
    command = [f"{venv}/bin/python", "-m", "vllm.entrypoints.launchers.api_server.entry"]
    command += ["--model", model, "--dtype", dtype, "--max-model-len", str(context)]
    command += ["--disable-log-stats", "--disable-uvicorn-access-log", *flags]
    return Launch(command, _vllm_environment(venv))


@contextmanager
def ray_llm(venv: Path, settings: dict[str, Any], arguments: Sequence[str]) -> Iterator[Launch]:
    """`settings` are Hocket's, of those that vLLM shares. Its Ray is set up as Hocket's own is."""
    from hocket.actors.hosts.ray_cluster import private_environment  # `gpu` runs without Ray.

    engine = {"dtype": VLLM_DTYPE, "max_model_len": 2048, "disable_log_stats": True} | settings
    script = [f"{venv}/bin/python", str(PROGRAMS / "ray_llm.py")]
    command = [*script, engine.pop("model"), json.dumps(engine), *arguments]
    variables = {
        "RAY_DATA_USAGE_DISABLED": "1",
        # Those of Serve's switches for throughput that open no more ports.
        "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
        "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    }
    with private_environment() as private:
        yield Launch(command, private | _vllm_environment(venv) | variables)


def _vllm_environment(venv: Path) -> dict[str, str]:
    """With every core, and the allocator and OpenMP that its documentation asks for."""
    tcmalloc = ctypes.util.find_library("tcmalloc_minimal")
    if not tcmalloc:
        raise SystemExit("vLLM is at its best only with tcmalloc: install libtcmalloc-minimal4")
    preloads = [tcmalloc, *venv.glob("lib/libiomp5.so")]
    return {
        "VLLM_CPU_KVCACHE_SPACE": str(VLLM_KV_GIB),
        "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, CORES)),
        "LD_PRELOAD": ":".join(map(str, preloads)),
        # It must report nothing, and listen on loopback only.
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
    }


def llama_tool(source: Path, name: str) -> str:
    """Such as `llama-server` or `llama-perplexity`."""
    return str(source / "build/bin" / name)


def llama_server(
    source: Path, file: Path, slots: int, context: int, flags: Sequence[str] = ()
) -> Launch:
    """Each slot holds `context` tokens.

    Its defaults, with flash attention and f16 KV, were the fastest found: fp32 KV, one KV buffer,
    other batch sizes, pinned threads and reading the file instead of mapping it gained nothing.
    """
    threads = len(CORES)
    usual = f"--offline -t {threads} -tb {threads} --cache-ram 0 -np {slots} -c {slots * context}"
    return Launch([llama_tool(source, "llama-server"), "-m", str(file), *usual.split(), *flags], {})
