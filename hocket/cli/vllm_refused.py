"""The flags of `vllm serve` that are refused, each with what to write instead."""

from hocket.cli.vllm_rows import refused

REFUSED = [
    # Security.
    *refused(
        "Hocket speaks plain HTTP: put a proxy such as nginx in front of it for TLS",
        """
        --ssl-keyfile TEXT, --ssl-certfile TEXT, --ssl-ca-certs TEXT, --ssl-cert-reqs N=0,
        --ssl-ciphers TEXT, --enable-ssl-refresh
        """,
    ),
    *refused(
        "no middleware runs here: write --api-key for keys, or put a proxy in front",
        "--middleware TEXT",
    ),
    *refused(
        "write --allowed-origins alone, which allows every method and header, and no cookies",
        """
        --allow-credentials, --allowed-methods TEXT=["*"], --allowed-headers TEXT=["*"]
        """,
    ),
    *refused(
        "the server's limits are fixed: set tighter ones in a proxy",
        "--h11-max-incomplete-event-size N=4194304, --h11-max-header-count N=256",
    ),
    *refused("write --host and --port, where Hocket serves HTTP", "--uds TEXT, --grpc"),
    *refused("have the proxy strip its prefix from the path", "--root-path TEXT=/"),
    *refused(
        "write --max-waiting-seqs to bound the queue",
        "--max-num-queued-reqs N, --max-num-queued-tokens N",
    ),
    *refused("write --max-num-seqs", "--max-num-active-seqs N", to_vllm=True),
    *refused(
        "a checkpoint's code is that of its weights: write --revision", "--code-revision TEXT"
    ),
    # Results.
    *refused(
        "write --lora-modules, and name a LoRA adapter as a request's model",
        "--default-mm-loras JSON, --enable-prompt-adapter, --prompt-adapters TEXT...",
    ),
    *refused(
        "an adapter applies to every layer that it has weights for: leave it out",
        "--lora-target-modules TEXT...",
    ),
    *refused(
        "a model generates, embeds, ranks or transcribes as its checkpoint says: leave it out",
        """
        --runner TEXT=auto|generate|pooling, --convert TEXT=auto|none|embed,
        --task TEXT=auto|generate|embed|embedding|score|transcription
        """,
        idle="every route that the model can answer is served",
    ),
    *refused(
        "pooling follows the checkpoint's modules.json: set it there",
        "--pooler-config JSON, --override-pooler-config JSON",
    ),
    *refused(
        "write --chat-template with a Jinja template of the model's format",
        "--tokenizer-mode TEXT=auto|hf|slow|mistral",
        idle="the checkpoint's Hugging Face tokenizer and Jinja template are used",
    ),
    *refused("write --hf-overrides, or edit a copy of config.json", "--hf-config-path TEXT"),
    *refused(
        "leave it out, with the parser that it adds: formats are found from the chat template",
        "--tool-parser-plugin TEXT, --reasoning-parser-plugin TEXT, --reasoning-config JSON",
    ),
    *refused('write "strict": true in a request\'s tools', "--tool-strict-level TEXT=auto"),
    *refused("the server runs no tools: have the client run them", "--tool-server TEXT"),
    *refused(
        "the role of a reply is always assistant: leave it out", "--response-role TEXT=assistant"
    ),
    *refused("send return_token_ids in a request", "--return-tokens-as-token-ids, --tokens-only"),
    *refused("send stream_options.include_usage in a request", "--enable-force-include-usage"),
    *refused(
        "write --default-chat-template-kwargs for what the template should get",
        "--anthropic-disabled-thinking-effort TEXT=auto",
    ),
    *refused(
        "say so in the request's schema or grammar",
        """
        --guided-decoding-disable-any-whitespace, --guided-decoding-disable-additional-properties
        """,
    ),
    *refused(
        "send logit_bias, bad_words or a grammar in a request",
        "--logits-processors TEXT...",
        to_vllm=True,
    ),
    *refused(
        "replies have no such field: leave it out",
        "--enable-return-routed-experts, --return-sampling-mask, --aux-output-config JSON",
    ),
    *refused(
        "write --mm-processor-kwargs for the image processor's options", "--media-io-kwargs JSON"
    ),
    *refused(
        "write --quantization int8, int4 or fp8, or give a quantised checkpoint",
        "--quantization-config JSON",
        to_vllm=True,
    ),
    *refused(
        "write --kv-cache-dtype alone, which holds for all layers",
        "--kv-cache-dtype-skip-layers TEXT...",
        to_vllm=True,
    ),
    *refused(
        "an fp8 KV cache takes its scales from the checkpoint: leave it out",
        "--calculate-kv-scales, --quantization-param-path TEXT",
    ),
    *refused(
        "an image encoder runs in the model's dtype: leave it out",
        """
        --mm-encoder-attn-dtype TEXT, --mm-encoder-fp8-scale-path TEXT,
        --mm-encoder-fp8-scale-save-path TEXT, --mm-encoder-fp8-scale-save-margin X=1.5
        """,
    ),
    *refused(
        "only vLLM has this: write --engine vllm",
        """
        --worker-cls TEXT=auto, --worker-extension-cls TEXT, --scheduler-cls TEXT,
        --model-class-overrides JSON, --additional-config JSON, --watermark-config JSON,
        --diffusion-config -dc JSON
        """,
        to_vllm=True,
    ),
    *refused(
        "no plugin reads a request here: prepare it in the client",
        "--io-processor-plugin TEXT, --logits-processor-pattern TEXT",
    ),
    # Clusters.
    *refused(
        "join the nodes with `ray start`, and run one `hocket serve` with -tp, -dp and -pp",
        """
        --headless, --nnodes -n N=1, --node-rank -r N=0, --data-parallel-rank -dpn N,
        --data-parallel-start-rank -dpr N=0, --data-parallel-hybrid-lb -dph,
        --data-parallel-external-lb -dpe, --data-parallel-multi-port-external-lb -dpm
        """,
    ),
    *refused(
        "write --prefill-replicas and --decode-replicas in one command", "--kv-transfer-config JSON"
    ),
    *refused(
        "a replica runs its own image encoder: leave it out",
        "--mm-encoder-only, --ec-transfer-config JSON, --ec-manager-config JSON",
    ),
    *refused("set CUDA_VISIBLE_DEVICES", "--device-ids TEXT"),
]
