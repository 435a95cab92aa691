"""Every flag of `vllm serve`, with older ones that recipes still show, and what it does here."""

from hocket.cli.vllm_noted import NOTED
from hocket.cli.vllm_refused import REFUSED
from hocket.cli.vllm_rows import honoured

_HONOURED = [
    *honoured(
        "as in vLLM",
        """
        --model TEXT, --config TEXT, --host TEXT, --port N, --api-key TEXT...,
        --allowed-origins TEXT, --log-level TEXT, --served-model-name TEXT..., --revision TEXT,
        --tokenizer TEXT, --tokenizer-revision TEXT, --trust-remote-code, --hf-overrides JSON,
        --model-impl TEXT, --dtype TEXT, --quantization -q TEXT, --load-format TEXT, --seed N,
        --max-model-len N, --logprobs-mode TEXT, --generation-config TEXT,
        --override-generation-config JSON, --chat-template TEXT,
        --default-chat-template-kwargs JSON, --tool-call-parser TEXT, --reasoning-parser TEXT,
        --tensor-parallel-size -tp N, --pipeline-parallel-size -pp N, --data-parallel-size -dp N,
        --gpu-memory-utilization --device-memory-utilization X, --kv-cache-dtype TEXT,
        --enable-prefix-caching, --enforce-eager, --max-num-seqs N, --max-num-batched-tokens N,
        --allowed-media-domains TEXT..., --limit-mm-per-prompt JSON, --mm-processor-kwargs JSON,
        --device TEXT, --speculative-model TEXT, --num-speculative-tokens N,
        --enable-lora, --max-loras N, --max-lora-rank N, --lora-modules TEXT...
        """,
    ),
    *honoured(
        "as --speculative-model and --num-speculative-tokens",
        "--speculative-config -sc JSON, --spec-method TEXT, --spec-model TEXT, --spec-tokens N",
        to_vllm=True,
    ),
    *honoured("as --overlap-scheduling", "--async-scheduling"),
    *honoured("as --hf-overrides", "--rope-scaling JSON, --rope-theta X"),
    *honoured("as --limit-mm-per-prompt.image 0", "--language-model-only"),
    *honoured("for its reasoning_parser", "--structured-outputs-config JSON"),
    *honoured("as $HF_HUB_CACHE", "--download-dir TEXT"),
    *honoured("as $HF_TOKEN", "--hf-token TEXT?"),
]

VLLM_FLAGS = {flag.name: flag for flag in (*_HONOURED, *NOTED, *REFUSED)}
