"""What to tell someone who uses one of vLLM's commands, flags or values. docs/from-vllm.md is generated from this."""

import re

from msgspec import Struct


class VllmFlag(Struct, frozen=True):
    names: list[str]  # vLLM's flags to which the same advice applies
    advice: str
    equivalent: str | None = None  # Baton's flag, if it has one


def _renamed(names: str, equivalent: str, note: str = "") -> VllmFlag:
    return VllmFlag(names.split(), f"Use {equivalent}{note}.", equivalent)


def _automatic(names: str, how: str) -> VllmFlag:
    return VllmFlag(names.split(), f"Leave it out, since this is automatic: {how}.")


def _lacking(names: str, feature: str, instead: str = "") -> VllmFlag:
    return VllmFlag(names.split(), f"Baton lacks {feature}. {instead}".rstrip())


COMMAND_ADVICE = {
    "serve": "Use `baton up MODEL`.",
    "chat": "Open the router's URL in a browser, or use any OpenAI client.",
    "complete": "Send a request to `/v1/completions`.",
    "bench": "Use the programs in the `benchmarks` folder of Baton's checkout.",
    "run-batch": "Baton lacks offline batches. Send the requests to a running router.",
}

VLLM_FLAGS = [
    VllmFlag(["--model"], "Give the model without a flag, right after the command."),
    _renamed("--tensor-parallel-size -tp", "--tensor-parallel"),
    _renamed("--data-parallel-size -dp --data-parallel-size-local -dpl", "--generation", " to run several workers"),
    _renamed("--device-ids", "--device", ", or set CUDA_VISIBLE_DEVICES"),
    _renamed("--gpu-memory-utilization --device-memory-utilization", "--memory-fraction"),
    _renamed("--kv-cache-memory-bytes --num-gpu-blocks-override", "--kv-cache-tokens", ", which counts tokens"),
    _renamed(
        "--max-num-batched-tokens --max-num-scheduled-tokens --long-prefill-token-threshold",
        "--step-tokens",
        " to limit a step",
    ),
    _renamed("--max-num-seqs --max-num-active-seqs", "--max-running"),
    _renamed("--max-num-queued-reqs --max-num-queued-tokens", "--max-waiting", ", which counts sequences"),
    _renamed("--api-server-count -asc", "--processes"),
    _renamed("--allowed-origins", "--cors-origin", ", once for each origin"),
    _automatic("--allowed-methods --allowed-headers", "an origin in --cors-origin may use them all"),
    _renamed("--ssl-certfile", "--tls-cert"),
    _renamed("--ssl-keyfile", "--tls-key"),
    _renamed("--shutdown-timeout", "--drain-seconds"),
    _renamed("--sse-keep-alive-interval", "--keep-alive-seconds"),
    _renamed("--load-format", "--random-weights", " in place of dummy. Otherwise Baton reads only safetensors"),
    _renamed("--tokenizer-revision", "--revision", ", which covers the tokenizer too"),
    _renamed(
        "--data-parallel-address -dpa --data-parallel-rpc-port --data-parallel-rank --headless",
        "--redis",
        ": workers on any host join a fleet through its Redis",
    ),
    VllmFlag(["--hf-token"], "Set the variable HF_TOKEN."),
    VllmFlag(["--download-dir"], "Set the variable HF_HOME."),
    VllmFlag(["--seed"], "Send a seed with each request."),
    _automatic(
        "--enable-prefix-caching --prefix-caching-hash-algo",
        "prefix caching is always on, and a request opts out with a cache_salt of its own",
    ),
    _automatic("--enable-chunked-prefill", "long prompts are always computed in chunks"),
    _automatic("--async-scheduling --num-scheduler-steps", "the next step is scheduled during this one when possible"),
    _automatic("--scheduling-policy", "tenants share a worker fairly, and priority orders the requests of each"),
    _automatic("--kv-transfer-config --kv-events-config", "workers find and transfer each other's KV blocks"),
    _automatic("--enable-auto-tool-choice --tool-call-parser", "the format of tool calls is detected from the model"),
    _automatic("--reasoning-parser --enable-reasoning", "the format of reasoning is detected from the model"),
    _automatic("--structured-outputs-config --guided-decoding-backend", "structured output is always available"),
    _automatic("--chat-template-content-format", "messages are put in the form that the template reads"),
    _automatic("--generation-config", "sampling defaults come from the model's own generation config"),
    _automatic("--tokenizer-mode --config-format --model-impl", "models and tokenizers load through transformers"),
    _automatic("--language-model-only", "only the text model of a multimodal checkpoint is loaded"),
    _automatic("--attention-backend --attention-config -ac --moe-backend", "a worker chooses kernels for its device"),
    _automatic(
        "--compilation-config -cc --optimization-level -O -O0 -O1 -O2 -O3 --cudagraph-capture-sizes "
        "--max-cudagraph-capture-size",
        "a GPU worker captures and checks its own CUDA graphs",
    ),
    _automatic(
        "--distributed-executor-backend --disable-custom-all-reduce",
        "a worker starts a process for each of its GPUs, and they use NCCL",
    ),
    _automatic(
        "--disable-hybrid-kv-cache-manager --disable-sliding-window --mamba-cache-mode",
        "one KV cache serves full, sliding-window and recurrent layers",
    ),
    _automatic("--enable-prompt-tokens-details", "replies report their cached tokens"),
    _automatic("--enable-request-id-headers", "replies carry an x-request-id header"),
    _automatic("--enable-log-requests --disable-log-requests", "each request gets one line in the log"),
    _lacking("--enforce-eager", "a switch for CUDA graphs", "A worker runs without them if they fail its check."),
    _lacking("--quantization -q --quantization-config", "quantization", "Use the model's bfloat16 checkpoint."),
    _lacking("--kv-cache-dtype --calculate-kv-scales", "a quantized KV cache"),
    _lacking(
        "--speculative-config -sc --spec-method --spec-model --spec-tokens --speculative-model "
        "--num-speculative-tokens",
        "speculative decoding",
    ),
    _lacking(
        "--enable-lora --lora-modules --max-loras --max-lora-rank --max-cpu-loras --lora-dtype",
        "LoRA adapters",
        "Merge the adapter into the weights.",
    ),
    _lacking(
        "--pipeline-parallel-size -pp --nnodes --node-rank --master-addr --master-port",
        "pipeline parallelism, and workers that span hosts",
        "On one host, use --tensor-parallel.",
    ),
    _lacking("--enable-expert-parallel -ep --enable-eplb --all2all-backend", "expert parallelism"),
    _lacking("--decode-context-parallel-size -dcp --prefill-context-parallel-size -pcp", "context parallelism"),
    _lacking("--cpu-offload-gb --swap-space --kv-offloading-size --kv-offloading-backend", "offloading to host memory"),
    _lacking("--enable-sleep-mode", "a sleep mode"),
    _lacking("--trust-remote-code --code-revision", "remote code", "It serves only models that transformers defines."),
    _lacking(
        "--limit-mm-per-prompt --mm-processor-kwargs --mm-processor-cache-gb --mm-encoder-tp-mode "
        "--media-io-kwargs --allowed-local-media-path --allowed-media-domains",
        "image, audio and video input",
    ),
    _lacking("--runner --convert --task --pooler-config", "embedding, scoring and classification models"),
    _lacking(
        "--tokenizer --hf-overrides --hf-config-path --rope-scaling --override-generation-config",
        "overrides of a model's files",
        "Serve a folder with edited copies of them.",
    ),
    _lacking("--skip-tokenizer-init --enable-prompt-embeds", "serving without a tokenizer, and embeddings as input"),
    _lacking("--max-logprobs --logprobs-mode", "settings for logprobs", "They are the model's raw ones, up to 20."),
    _lacking("--return-tokens-as-token-ids", "this switch", "Send return_tokens_as_token_ids with a request."),
    _lacking(
        "--logits-processors --tool-parser-plugin --reasoning-parser-plugin --middleware --worker-cls --scheduler-cls",
        "plugins",
    ),
    _lacking("--allow-credentials", "cookies", "A page sends its key in a header."),
    _lacking(
        "--root-path --uds --ssl-ca-certs --ssl-cert-reqs",
        "path prefixes, Unix sockets and client certificates",
        "Put a reverse proxy in front of the router.",
    ),
    _lacking(
        "--log-level --uvicorn-log-level --disable-log-stats --disable-uvicorn-access-log "
        "--max-log-len --enable-log-outputs",
        "settings for its logs",
    ),
    _lacking("--otlp-traces-endpoint --collect-detailed-traces --profiler-config", "tracing and profiling"),
]

# For flags that both have: a pattern of the values that only vLLM takes, and what to write instead.
_VALUE_ADVICE = [
    ("--dtype", r"half", "vLLM's half is float16."),
    ("--dtype", r"float", "vLLM's float is float32."),
    ("--max-model-len", r"-1|auto", "Leave it out, since fitting it to the KV cache is automatic."),
    ("--max-model-len", r"[\d.]+[kKmMgG]", "Baton lacks vLLM's suffixes, so write the number out."),
]

_BY_NAME = {name: flag for flag in VLLM_FLAGS for name in flag.names}


def find_vllm_flag(name: str) -> VllmFlag | None:
    """Looks a flag up in any of vLLM's spellings: with underscores, with `--no-`, or with a JSON key after a dot."""
    return _BY_NAME.get(re.sub(r"^--no-", "--", name.partition(".")[0].replace("_", "-")))


def advice_for_value(name: str, value: object) -> str:
    """What to use instead of a value that vLLM takes for the flag `name`. It is empty for any other value."""
    if isinstance(value, str | int):
        for flag, pattern, advice in _VALUE_ADVICE:
            if flag == name and re.fullmatch(pattern, str(value)):
                return advice
    return ""
