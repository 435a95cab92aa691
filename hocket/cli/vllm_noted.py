"""The flags of `vllm serve` that have no effect here, each with the reason that its note gives."""

from hocket.cli.vllm_rows import noted

NOTED = [
    # What Hocket always does.
    *noted("tool calls are always parsed", "--enable-auto-tool-choice"),
    *noted("thoughts are always parted from the answer", "--enable-reasoning"),
    *noted(
        'tool_choice "none" always leaves the tools out of the prompt',
        "--exclude-tools-when-tool-choice-none",
    ),
    *noted(
        "the template gets each message as text, or in parts where it needs them",
        "--chat-template-content-format TEXT, --interleave-mm-strings",
    ),
    *noted("usage always has prompt_tokens_details", "--enable-prompt-tokens-details"),
    *noted("X-Request-Id is always sent", "--enable-request-id-headers"),
    *noted(
        "a silent stream always gets a comment within 20 seconds", "--sse-keep-alive-interval N"
    ),
    *noted("requests always go by priority, and then by arrival", "--scheduling-policy TEXT"),
    *noted(
        "long prompts are always prefilled in chunks of up to --max-num-batched-tokens",
        """
        --enable-chunked-prefill, --long-prefill-token-threshold N,
        --long-prefill-token-threshold-adaptive, --disable-chunked-mm-input,
        --max-num-scheduled-tokens N
        """,
        to_vllm=True,
    ),
    *noted(
        "a replica that fails is always replaced",
        "--enable-fault-tolerance, --fault-tolerance-config JSON",
    ),
    *noted("open requests always get ten minutes to finish", "--shutdown-timeout N"),
    *noted(
        "grammars always run on llguidance",
        "--guided-decoding-backend TEXT, --guided-decoding-disable-fallback",
    ),
    *noted("the tokenizer is loaded if the checkpoint has one", "--skip-tokenizer-init"),
    # Speed, memory and placement.
    *noted(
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
    *noted(
        "Hocket captures its own graphs, unless it has --enforce-eager",
        """
        --compilation-config -cc JSON, --optimization-level -O N, --performance-mode TEXT,
        --cudagraph-capture-sizes N..., --max-cudagraph-capture-size N
        """,
        to_vllm=True,
    ),
    *noted(
        "Hocket schedules its own steps",
        """
        --stream-interval N, --watermark X, --scheduler-reserve-full-isl,
        --prefill-schedule-interval N
        """,
        to_vllm=True,
    ),
    *noted(
        "Hocket lays out its own KV pool",
        """
        --block-size N, --disable-hybrid-kv-cache-manager, --prefix-caching-hash-algo TEXT,
        --prefix-cache-retention-interval N, --prefix-match-unit N, --kv-sharing-fast-prefill,
        --swa-bounded-replay, --enable-cumem-allocator
        """,
        to_vllm=True,
    ),
    *noted(
        "Hocket lays out its own recurrent states",
        """
        --mamba-cache-dtype TEXT, --mamba-ssm-cache-dtype TEXT, --mamba-block-size N,
        --mamba-cache-mode TEXT, --enable-mamba-shared-prefix-checkpoint,
        --enable-mamba-cache-stochastic-rounding, --mamba-cache-philox-rounds N
        """,
        to_vllm=True,
    ),
    *noted(
        "for a KV pool of a fixed size, write --kv-cache-tokens",
        "--kv-cache-memory-bytes N, --num-gpu-blocks-override N",
        to_vllm=True,
    ),
    *noted(
        "a model keeps its window, which gives the same results within it",
        "--disable-sliding-window",
        to_vllm=True,
    ),
    *noted(
        "KV stays on the device, and a preempted sequence is computed again",
        "--kv-offloading-size X, --kv-offloading-backend TEXT",
        to_vllm=True,
    ),
    *noted("a preempted sequence is computed again", "--swap-space X, --preemption-mode TEXT"),
    *noted(
        "the weights stay on the device; to make them fit, see --quantization and -tp",
        """
        --cpu-offload-gb X, --cpu-offload-params TEXT..., --offload-backend TEXT,
        --offload-group-size N, --offload-num-in-group N, --offload-prefetch-step N,
        --offload-params TEXT..., --engram-config JSON
        """,
        to_vllm=True,
    ),
    *noted(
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
    *noted(
        "Hocket shares out the experts over all of a replica's shards itself",
        """
        --enable-expert-parallel -ep, --enable-ep-weight-filter, --all2all-backend TEXT,
        --enable-eplb, --eplb-config JSON, --expert-placement-strategy TEXT
        """,
        to_vllm=True,
    ),
    *noted(
        "Hocket splits the steps that gain by it; see --micro-batching",
        """
        --enable-dbo, --ubatch-size N, --dbo-decode-token-threshold N,
        --dbo-prefill-token-threshold N
        """,
        to_vllm=True,
    ),
    *noted(
        "Hocket's shards are laid out by -tp, -dp and -pp alone",
        """
        --decode-context-parallel-size -dcp N, --prefill-context-parallel-size -pcp N,
        --dcp-comm-backend TEXT, --dcp-q-replicate, --dcp-kv-cache-interleave-size N,
        --cp-kv-cache-interleave-size N, --enable-hc-sp, --enable-batch-sharded-sampling
        """,
        to_vllm=True,
    ),
    *noted(
        "Hocket chooses its own collectives",
        """
        --disable-custom-all-reduce, --disable-nccl-for-dp-synchronization, --dp-sync-interval N,
        --enable-shm-tensor-arena, --distributed-timeout-seconds N,
        --cpu-distributed-timeout-seconds N
        """,
        to_vllm=True,
    ),
    *noted(
        "shards are not bound to NUMA nodes",
        "--numa-bind, --numa-bind-nodes N..., --numa-bind-cpus TEXT...",
        to_vllm=True,
    ),
    *noted(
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
    *noted(
        "one process takes the requests; `serve deploy` runs several",
        """
        --api-server-count -asc N, --renderer-num-workers N, --disable-frontend-multiprocessing,
        --tokenizer-pool-size N
        """,
    ),
    *noted(
        "Hocket caches and encodes images in its own way",
        """
        --mm-processor-cache-gb X, --mm-processor-cache-type TEXT, --mm-hasher-algorithm TEXT,
        --mm-shm-cache-max-object-size-mb N, --mm-encoder-tp-mode TEXT, --skip-mm-profiling,
        --mm-tensor-ipc TEXT, --mm-processor-device TEXT, --mm-ipc-gpu-memory-gb X,
        --mm-device-do-normalize
        """,
        to_vllm=True,
    ),
    *noted(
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
    *noted(
        "Hocket chooses how to draft",
        """
        --ngram-prompt-lookup-max N, --ngram-prompt-lookup-min N,
        --speculative-draft-tensor-parallel-size N, --speculative-max-model-len N,
        --speculative-disable-by-batch-size N, --speculative-disable-mqa-scorer
        """,
    ),
    # Logs and metrics.
    *noted(
        "the log has a line for each request, never with its text; see --log-level",
        """
        --enable-log-requests, --disable-log-requests, --enable-log-outputs, --enable-log-deltas,
        --max-log-len N, --log-error-stack, --uvicorn-log-level TEXT,
        --disable-uvicorn-access-log, --disable-access-log-for-endpoints TEXT,
        --logging-config JSON, --log-config-file TEXT
        """,
    ),
    *noted(
        "statistics are at /metrics and /stats, and not in the log",
        """
        --disable-log-stats, --aggregate-engine-logging, --enable-server-load-tracking,
        --enable-per-request-metrics, --per-request-spec-decode-metrics TEXT,
        --show-hidden-metrics-for-version TEXT, --kv-cache-metrics, --kv-cache-metrics-sample X,
        --custom-histogram-buckets JSON, --cudagraph-metrics, --enable-mfu-metrics,
        --enable-logging-iteration-details, --kv-events-config JSON
        """,
    ),
    *noted(
        "no traces are sent; --trace FILE writes a timeline",
        """
        --otlp-traces-endpoint TEXT, --collect-detailed-traces TEXT..., --profiler-config JSON,
        --enable-layerwise-nvtx-tracing, --ray-workers-use-nsight
        """,
    ),
    *noted(
        "it checks a part of vLLM that Hocket lacks",
        "--fail-on-environ-validation, --jit-monitor-mode TEXT, --jit-monitor-verbose",
        to_vllm=True,
    ),
    *noted(
        "system_fingerprint always names the weights' version",
        "--fingerprint-mode TEXT, --fingerprint-value TEXT",
    ),
    # They allow requests that get an error here.
    *noted("a request may ask for up to 20 logprobs", "--max-logprobs N"),
    *noted(
        "media is never read from the server's files; send it as a data: URL",
        "--allowed-local-media-path TEXT",
    ),
    *noted(
        "a request cannot bring a template, or options for the image processor",
        "--trust-request-chat-template, --trust-request-mm-kwargs",
    ),
    *noted(
        "only Python's Engine and Client take embeddings, and only those of a prompt",
        "--enable-prompt-embeds, --enable-mm-embeds",
    ),
    *noted("video is not supported", "--video-pruning-rate X, --video-pruning-method TEXT"),
    *noted(
        "its routes and fields do not exist here",
        """
        --enable-tokenizer-info-endpoint, --enable-scale-out, --enable-trace-replay,
        --cohere-format TEXT, --cohere-is-reasoning-model, --grpc-port N, --enable-elastic-ep,
        --elastic-ep-max-dp-size N
        """,
    ),
    *noted(
        "the server has no pages of documentation", "--disable-fastapi-docs, --enable-offline-docs"
    ),
    *noted(
        "weights are updated through /hocket/v1/update_weights; see --admin-key",
        "--weight-transfer-config JSON",
    ),
    *noted("/sleep and /wake_up are always there; see --admin-key", "--enable-sleep-mode"),
    *noted(
        "sleep gives back the weights and the KV pool, and keeps graphs and communicators",
        """
        --sleep-mode-offload-cudagraph, --sleep-preserve-parameter-names TEXT...,
        --enable-nccl-comm-suspend
        """,
    ),
    *noted("every loaded adapter stays in host memory", "--max-cpu-loras N"),
    *noted(
        "Hocket lays out and runs adapters in its own way",
        "--lora-dtype TEXT, --fully-sharded-loras, --specialize-active-lora",
    ),
    *noted(
        "an adapter that needs this is refused when it is loaded",
        """
        --enable-tower-connector-lora, --enable-mixed-moe-lora-format, --enable-moe-shared-loras,
        --max-lora-cls-labels N, --lora-extra-vocab-size N, --long-lora-scaling-factors X...
        """,
    ),
]
