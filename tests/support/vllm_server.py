"""vLLM's own server on the CPU, kept to this machine."""

import os
import signal
import subprocess
import sys
import urllib.request
from contextlib import contextmanager, suppress

from huggingface_hub import snapshot_download

from hocket.bench.server import free_port

# By default it reports its use, asks clouds' metadata addresses, and listens on every interface.
_LOCAL = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_ADDRESS": "local",
    "HF_HUB_OFFLINE": "1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
}
_FILES = ["model.safetensors", "*.json", "*.txt"]


@contextmanager
def vllm_serving(model, log, *flags):
    """Its URL. The `vllm` command is the same server, but looks for a package of another name."""
    folder = snapshot_download(model, allow_patterns=_FILES)
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", *flags]
    command += ["--model", folder, "--served-model-name", model]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    with (
        log.open("w") as file,
        subprocess.Popen(
            command, env=os.environ | _LOCAL, stdout=file, stderr=file, process_group=0
        ) as process,
    ):
        try:
            while not _is_up(url):
                with suppress(subprocess.TimeoutExpired):
                    process.wait(0.5)
                    raise AssertionError(log.read_text())
            yield url
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(30)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _is_up(url):
    try:
        with urllib.request.urlopen(f"{url}/health"):
            return True
    except OSError:
        return False
