"""Every flag of `vllm serve`, with older ones that recipes still show, and what it does here.

A row gives each flag as its spellings, the kind of its value, and after `=` the values at which a
refused flag does nothing. A flag with no kind is a switch, and `...` takes several values.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Literal

Verdict = Literal["honoured", "noted", "refused"]


@dataclass(frozen=True)
class VllmFlag:
    spellings: tuple[str, ...]  # the first is its name
    kind: str  # N, X, TEXT or JSON, with ... or ? after it; empty for a switch
    verdict: Verdict
    says: str  # how it is honoured, why it has no effect, or what to write instead
    to_vllm: bool  # With engine="vllm" it goes into `vllm_args`, whatever the verdict.
    idle_values: tuple[str, ...]
    says_if_idle: str

    @property
    def name(self) -> str:
        return self.spellings[0]

    @property
    def nargs(self) -> int | str | None:
        """As argparse says it."""
        if not self.kind:
            return 0
        return {".": "+", "?": "?"}.get(self.kind[-1])


def _row(
    verdict: Verdict,
    says: str,
    flags: str,
    to_vllm: bool = False,
    idle: str = "that is how Hocket works already",
) -> Iterator[VllmFlag]:
    for flag in flags.split(","):
        usage, _, values = flag.strip().partition("=")
        words = usage.split()
        kind = "" if words[-1].startswith("-") else words.pop()
        idle_values = tuple(values.split("|")) if values else ()
        yield VllmFlag(tuple(words), kind, verdict, says, to_vllm, idle_values, idle)


_honoured = partial(_row, "honoured")
_noted = partial(_row, "noted")
_refused = partial(_row, "refused")

_TABLE = [
    *_honoured(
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
    *_honoured(
        "as --speculative-model and --num-speculative-tokens",
        "--speculative-config -sc JSON, --spec-method TEXT, --spec-model TEXT, --spec-tokens N",
        to_vllm=True,
    ),
    *_honoured("as --overlap-scheduling", "--async-scheduling"),
    *_honoured("as --hf-overrides", "--rope-scaling JSON, --rope-theta X"),
    *_honoured("as --limit-mm-per-prompt.image 0", "--language-model-only"),
    *_honoured("for its reasoning_parser", "--structured-outputs-config JSON"),
    *_honoured("as $HF_HUB_CACHE", "--download-dir TEXT"),
    *_honoured("as $HF_TOKEN", "--hf-token TEXT?"),
    # What Hocket always does.
    *_noted("tool calls are always parsed", "--enable-auto-tool-choice"),
    *_noted("thoughts are always parted from the answer", "--enable-reasoning"),
    *_noted(
        'tool_choice "none" always leaves the tools out of the prompt',
        "--exclude-tools-when-tool-choice-none",
    ),
    *_noted(
        "the template gets each message as text, or in parts where it needs them",
        "--chat-template-content-format TEXT, --interleave-mm-strings",
    ),
    *_noted("usage always has prompt_tokens_details", "--enable-prompt-tokens-details"),
    *_noted("X-Request-Id is always sent", "--enable-request-id-headers"),
    *_noted(
        "a silent stream always gets a comment within 20 seconds", "--sse-keep-alive-interval N"
    ),
    *_noted("requests always go by priority, and then by arrival", "--scheduling-policy TEXT"),
    *_noted(
        "long prompts are always prefilled in chunks of up to --max-num-batched-tokens",
        """
        --enable-chunked-prefill, --long-prefill-token-threshold N,
        --long-prefill-token-threshold-adaptive, --disable-chunked-mm-input,
        --max-num-scheduled-tokens N
        """,
        to_vllm=True,
    ),
    *_noted(
        "a replica that fails is always replaced",
        "--enable-fault-tolerance, --fault-tolerance-config JSON",
    ),
    *_noted("open requests always get ten minutes to finish", "--shutdown-timeout N"),
    *_noted(
        "grammars always run on llguidance",
        "--guided-decoding-backend TEXT, --guided-decoding-disable-fallback",
    ),
    *_noted("the tokenizer is loaded if the checkpoint has one", "--skip-tokenizer-init"),
    # Speed, memory and placement.
    *_noted(
        "Hocket chooses its own kernels",
        """
        --attention-backend TEXT, --attention-config -ac JSON, --moe-backend TEXT,
        --linear-backend TEXT, --kernel-config JSON, --ir-op-priority JSON,
        --enable-flashinfer-autotune, --sparse-indexer-topk-backend TEXT,
        --gdn-prefill-backend TEXT, --kda-prefill-backend TEXT, --kda-decode-backend TEXT,
        --mamba-backend TEXT, --mamba-ssu-algorithm TEXT, --use-replayssm,
        --replayssm-buffer-len N, --disable-cascade-attn, --use-fp64-gumbel,
        --mm-encoder-attn-backend TEXT
        """,
        to_vllm=True,
    ),
    *_noted(
        "Hocket captures its own graphs, unless it has --enforce-eager",
        """
        --compilation-config -cc JSON, --optimization-level -O N, --performance-mode TEXT,
        --cudagraph-capture-sizes N..., --max-cudagraph-capture-size N
        """,
        to_vllm=True,
    ),
    *_noted(
        "Hocket schedules its own steps",
        """
        --stream-interval N, --watermark X, --scheduler-reserve-full-isl,
        --prefill-schedule-interval N
        """,
        to_vllm=True,
    ),
    *_noted(
        "Hocket lays out its own KV pool",
        """
        --block-size N, --disable-hybrid-kv-cache-manager, --prefix-caching-hash-algo TEXT,
        --prefix-cache-retention-interval N, --prefix-match-unit N, --kv-sharing-fast-prefill,
        --swa-bounded-replay, --enable-cumem-allocator
        """,
        to_vllm=True,
    ),
    *_noted(
        "Hocket lays out its own recurrent states",
        """
        --mamba-cache-dtype TEXT, --mamba-ssm-cache-dtype TEXT, --mamba-block-size N,
        --mamba-cache-mode TEXT, --enable-mamba-shared-prefix-checkpoint,
        --enable-mamba-cache-stochastic-rounding, --mamba-cache-philox-rounds N
        """,
        to_vllm=True,
    ),
    *_noted(
        "for a KV pool of a fixed size, write --kv-cache-tokens",
        "--kv-cache-memory-bytes N, --num-gpu-blocks-override N",
        to_vllm=True,
    ),
    *_noted(
        "a model keeps its window, which gives the same results within it",
        "--disable-sliding-window",
        to_vllm=True,
    ),
    *_noted(
        "KV stays on the device, and a preempted sequence is computed again",
        "--kv-offloading-size X, --kv-offloading-backend TEXT",
        to_vllm=True,
    ),
    *_noted("a preempted sequence is computed again", "--swap-space X, --preemption-mode TEXT"),
    *_noted(
        "the weights stay on the device; to make them fit, see --quantization and -tp",
        """
        --cpu-offload-gb X, --cpu-offload-params TEXT..., --offload-backend TEXT,
        --offload-group-size N, --offload-num-in-group N, --offload-prefetch-step N,
        --offload-params TEXT..., --engram-config JSON
        """,
        to_vllm=True,
    ),
    *_noted(
        "Hocket reads the checkpoint's config.json and safetensors itself",
        """
        --config-format TEXT, --ignore-patterns TEXT..., --use-tqdm-on-load,
        --safetensors-load-strategy TEXT, --safetensors-prefetch-num-threads N,
        --safetensors-prefetch-block-size N, --model-loader-extra-config JSON,
        --pt-load-map-location TEXT, --max-parallel-loading-workers N,
        --allow-deprecated-quantization
        """,
        to_vllm=True,
    ),
    *_noted(
        "Hocket shares out the experts over all of a replica's shards itself",
        """
        --enable-expert-parallel -ep, --enable-ep-weight-filter, --all2all-backend TEXT,
        --enable-eplb, --eplb-config JSON, --expert-placement-strategy TEXT
        """,
        to_vllm=True,
    ),
    *_noted(
        "Hocket splits the steps that gain by it; see --micro-batching",
        """
        --enable-dbo, --ubatch-size N, --dbo-decode-token-threshold N,
        --dbo-prefill-token-threshold N
        """,
        to_vllm=True,
    ),
    *_noted(
        "Hocket's shards are laid out by -tp, -dp and -pp alone",
        """
        --decode-context-parallel-size -dcp N, --prefill-context-parallel-size -pcp N,
        --dcp-comm-backend TEXT, --dcp-q-replicate, --dcp-kv-cache-interleave-size N,
        --cp-kv-cache-interleave-size N, --enable-hc-sp, --enable-batch-sharded-sampling
        """,
        to_vllm=True,
    ),
    *_noted(
        "Hocket chooses its own collectives",
        """
        --disable-custom-all-reduce, --disable-nccl-for-dp-synchronization, --dp-sync-interval N,
        --enable-shm-tensor-arena, --distributed-timeout-seconds N,
        --cpu-distributed-timeout-seconds N
        """,
        to_vllm=True,
    ),
    *_noted(
        "shards are not bound to NUMA nodes",
        "--numa-bind, --numa-bind-nodes N..., --numa-bind-cpus TEXT...",
        to_vllm=True,
    ),
    *_noted(
        "Ray places and connects the shards",
        """
        --distributed-executor-backend TEXT, --data-parallel-backend -dpb TEXT,
        --data-parallel-size-local -dpl N, --data-parallel-address -dpa TEXT,
        --data-parallel-rpc-port -dpp N, --master-addr TEXT, --master-port N,
        --data-parallel-supervisor-port N, --dp-supervisor-probe-interval-s X,
        --dp-supervisor-probe-timeout-s X, --dp-supervisor-probe-failure-threshold N,
        --worker-use-ray
        """,
    ),
    *_noted(
        "one process takes the requests; `serve deploy` runs several",
        """
        --api-server-count -asc N, --renderer-num-workers N, --disable-frontend-multiprocessing,
        --tokenizer-pool-size N
        """,
    ),
    *_noted(
        "Hocket caches and encodes images in its own way",
        """
        --mm-processor-cache-gb X, --mm-processor-cache-type TEXT, --mm-hasher-algorithm TEXT,
        --mm-shm-cache-max-object-size-mb N, --mm-encoder-tp-mode TEXT, --skip-mm-profiling,
        --mm-tensor-ipc TEXT, --mm-processor-device TEXT, --mm-ipc-gpu-memory-gb X,
        --mm-device-do-normalize
        """,
        to_vllm=True,
    ),
    *_noted(
        "it tunes a part of vLLM that Hocket lacks",
        """
        --enable-flash-late-interaction, --num-scheduler-steps N, --multi-step-stream-outputs,
        --scheduler-delay-factor X, --use-v2-block-manager, --num-lookahead-slots N,
        --disable-async-output-proc, --max-seq-len-to-capture N, --cuda-graph-sizes N...,
        --max-num-partial-prefills N, --max-long-partial-prefills N,
        --disable-mm-preprocessor-cache, --max-context-len-to-capture N, --engine-use-ray,
        --enable-multimodal-encoder-data-parallel, --tokenizer-pool-type TEXT
        """,
    ),
    *_noted(
        "Hocket chooses how to draft",
        """
        --ngram-prompt-lookup-max N, --ngram-prompt-lookup-min N,
        --speculative-draft-tensor-parallel-size N, --speculative-max-model-len N,
        --speculative-disable-by-batch-size N, --speculative-disable-mqa-scorer
        """,
    ),
    # Logs and metrics.
    *_noted(
        "the log has a line for each request, never with its text; see --log-level",
        """
        --enable-log-requests, --disable-log-requests, --enable-log-outputs, --enable-log-deltas,
        --max-log-len N, --log-error-stack, --uvicorn-log-level TEXT,
        --disable-uvicorn-access-log, --disable-access-log-for-endpoints TEXT,
        --logging-config JSON, --log-config-file TEXT
        """,
    ),
    *_noted(
        "statistics are at /metrics and /stats, and not in the log",
        """
        --disable-log-stats, --aggregate-engine-logging, --enable-server-load-tracking,
        --enable-per-request-metrics, --per-request-spec-decode-metrics TEXT,
        --show-hidden-metrics-for-version TEXT, --kv-cache-metrics, --kv-cache-metrics-sample X,
        --custom-histogram-buckets JSON, --cudagraph-metrics, --enable-mfu-metrics,
        --enable-logging-iteration-details, --kv-events-config JSON
        """,
    ),
    *_noted(
        "no traces are sent; --trace FILE writes a timeline",
        """
        --otlp-traces-endpoint TEXT, --collect-detailed-traces TEXT..., --profiler-config JSON,
        --enable-layerwise-nvtx-tracing, --ray-workers-use-nsight
        """,
    ),
    *_noted(
        "it checks a part of vLLM that Hocket lacks",
        "--fail-on-environ-validation, --jit-monitor-mode TEXT, --jit-monitor-verbose",
        to_vllm=True,
    ),
    *_noted(
        "system_fingerprint always names the weights' version",
        "--fingerprint-mode TEXT, --fingerprint-value TEXT",
    ),
    # They allow requests that get an error here.
    *_noted("a request may ask for up to 20 logprobs", "--max-logprobs N"),
    *_noted(
        "media is never read from the server's files; send it as a data: URL",
        "--allowed-local-media-path TEXT",
    ),
    *_noted(
        "a request cannot bring a template, or options for the image processor",
        "--trust-request-chat-template, --trust-request-mm-kwargs",
    ),
    *_noted(
        "only Python's Engine and Client take embeddings, and only those of a prompt",
        "--enable-prompt-embeds, --enable-mm-embeds",
    ),
    *_noted("video is not supported", "--video-pruning-rate X, --video-pruning-method TEXT"),
    *_noted(
        "its routes and fields do not exist here",
        """
        --enable-tokenizer-info-endpoint, --enable-scale-out, --enable-trace-replay,
        --cohere-format TEXT, --cohere-is-reasoning-model, --grpc-port N, --enable-elastic-ep,
        --elastic-ep-max-dp-size N
        """,
    ),
    *_noted(
        "the server has no pages of documentation", "--disable-fastapi-docs, --enable-offline-docs"
    ),
    *_noted(
        "weights are updated through /hocket/v1/update_weights; see --admin-key",
        "--weight-transfer-config JSON",
    ),
    *_noted("/sleep and /wake_up are always there; see --admin-key", "--enable-sleep-mode"),
    *_noted(
        "sleep gives back the weights and the KV pool, and keeps graphs and communicators",
        """
        --sleep-mode-offload-cudagraph, --sleep-preserve-parameter-names TEXT...,
        --enable-nccl-comm-suspend
        """,
    ),
    *_noted("every loaded adapter stays in host memory", "--max-cpu-loras N"),
    *_noted(
        "Hocket lays out and runs adapters in its own way",
        "--lora-dtype TEXT, --fully-sharded-loras, --specialize-active-lora",
    ),
    *_noted(
        "an adapter that needs this is refused when it is loaded",
        """
        --enable-tower-connector-lora, --enable-mixed-moe-lora-format, --enable-moe-shared-loras,
        --max-lora-cls-labels N, --lora-extra-vocab-size N, --long-lora-scaling-factors X...
        """,
    ),
    # Security.
    *_refused(
        "Hocket speaks plain HTTP: put a proxy such as nginx in front of it for TLS",
        """
        --ssl-keyfile TEXT, --ssl-certfile TEXT, --ssl-ca-certs TEXT, --ssl-cert-reqs N=0,
        --ssl-ciphers TEXT, --enable-ssl-refresh
        """,
    ),
    *_refused(
        "no middleware runs here: write --api-key for keys, or put a proxy in front",
        "--middleware TEXT",
    ),
    *_refused(
        "write --allowed-origins alone, which allows every method and header, and no cookies",
        """
        --allow-credentials, --allowed-methods TEXT=["*"], --allowed-headers TEXT=["*"]
        """,
    ),
    *_refused(
        "the server's limits are fixed: set tighter ones in a proxy",
        "--h11-max-incomplete-event-size N=4194304, --h11-max-header-count N=256",
    ),
    *_refused("write --host and --port, where Hocket serves HTTP", "--uds TEXT, --grpc"),
    *_refused("have the proxy strip its prefix from the path", "--root-path TEXT=/"),
    *_refused(
        "write --max-waiting-seqs to bound the queue",
        "--max-num-queued-reqs N, --max-num-queued-tokens N",
    ),
    *_refused("write --max-num-seqs", "--max-num-active-seqs N", to_vllm=True),
    *_refused(
        "a checkpoint's code is that of its weights: write --revision", "--code-revision TEXT"
    ),
    # Results.
    *_refused(
        "write --lora-modules, and name a LoRA adapter as a request's model",
        "--default-mm-loras JSON, --enable-prompt-adapter, --prompt-adapters TEXT...",
    ),
    *_refused(
        "an adapter applies to every layer that it has weights for: leave it out",
        "--lora-target-modules TEXT...",
    ),
    *_refused(
        "a model generates, embeds, ranks or transcribes as its checkpoint says: leave it out",
        """
        --runner TEXT=auto|generate|pooling, --convert TEXT=auto|none|embed,
        --task TEXT=auto|generate|embed|embedding|score|transcription
        """,
        idle="every route that the model can answer is served",
    ),
    *_refused(
        "pooling follows the checkpoint's modules.json: set it there",
        "--pooler-config JSON, --override-pooler-config JSON",
    ),
    *_refused(
        "write --chat-template with a Jinja template of the model's format",
        "--tokenizer-mode TEXT=auto|hf|slow|mistral",
        idle="the checkpoint's Hugging Face tokenizer and Jinja template are used",
    ),
    *_refused("write --hf-overrides, or edit a copy of config.json", "--hf-config-path TEXT"),
    *_refused(
        "leave it out, with the parser that it adds: formats are found from the chat template",
        "--tool-parser-plugin TEXT, --reasoning-parser-plugin TEXT, --reasoning-config JSON",
    ),
    *_refused('write "strict": true in a request\'s tools', "--tool-strict-level TEXT=auto"),
    *_refused("the server runs no tools: have the client run them", "--tool-server TEXT"),
    *_refused(
        "the role of a reply is always assistant: leave it out", "--response-role TEXT=assistant"
    ),
    *_refused("send return_token_ids in a request", "--return-tokens-as-token-ids, --tokens-only"),
    *_refused("send stream_options.include_usage in a request", "--enable-force-include-usage"),
    *_refused(
        "write --default-chat-template-kwargs for what the template should get",
        "--anthropic-disabled-thinking-effort TEXT=auto",
    ),
    *_refused(
        "say so in the request's schema or grammar",
        """
        --guided-decoding-disable-any-whitespace, --guided-decoding-disable-additional-properties
        """,
    ),
    *_refused(
        "send logit_bias, bad_words or a grammar in a request",
        "--logits-processors TEXT...",
        to_vllm=True,
    ),
    *_refused(
        "replies have no such field: leave it out",
        "--enable-return-routed-experts, --return-sampling-mask, --aux-output-config JSON",
    ),
    *_refused(
        "write --mm-processor-kwargs for the image processor's options", "--media-io-kwargs JSON"
    ),
    *_refused(
        "write --quantization int8, int4 or fp8, or give a quantised checkpoint",
        "--quantization-config JSON",
        to_vllm=True,
    ),
    *_refused(
        "write --kv-cache-dtype alone, which holds for all layers",
        "--kv-cache-dtype-skip-layers TEXT...",
        to_vllm=True,
    ),
    *_refused(
        "an fp8 KV cache takes its scales from the checkpoint: leave it out",
        "--calculate-kv-scales, --quantization-param-path TEXT",
    ),
    *_refused(
        "an image encoder runs in the model's dtype: leave it out",
        """
        --mm-encoder-attn-dtype TEXT, --mm-encoder-fp8-scale-path TEXT,
        --mm-encoder-fp8-scale-save-path TEXT, --mm-encoder-fp8-scale-save-margin X=1.5
        """,
    ),
    *_refused(
        "only vLLM has this: write --engine vllm",
        """
        --worker-cls TEXT=auto, --worker-extension-cls TEXT, --scheduler-cls TEXT,
        --model-class-overrides JSON, --additional-config JSON, --watermark-config JSON,
        --diffusion-config -dc JSON
        """,
        to_vllm=True,
    ),
    *_refused(
        "no plugin reads a request here: prepare it in the client",
        "--io-processor-plugin TEXT, --logits-processor-pattern TEXT",
    ),
    # Clusters.
    *_refused(
        "join the nodes with `ray start`, and run one `hocket serve` with -tp, -dp and -pp",
        """
        --headless, --nnodes -n N=1, --node-rank -r N=0, --data-parallel-rank -dpn N,
        --data-parallel-start-rank -dpr N=0, --data-parallel-hybrid-lb -dph,
        --data-parallel-external-lb -dpe, --data-parallel-multi-port-external-lb -dpm
        """,
    ),
    *_refused(
        "write --prefill-replicas and --decode-replicas in one command", "--kv-transfer-config JSON"
    ),
    *_refused(
        "a replica runs its own image encoder: leave it out",
        "--mm-encoder-only, --ec-transfer-config JSON, --ec-manager-config JSON",
    ),
    *_refused("set CUDA_VISIBLE_DEVICES", "--device-ids TEXT"),
]
VLLM_FLAGS = {flag.name: flag for flag in _TABLE}
