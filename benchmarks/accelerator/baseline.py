"""Runs transformers' continuous batching in this process. Unlike Baton, it does not pay for HTTP."""

import asyncio
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

from benchmarks.harness.client import BenchmarkError, Client, Reply


class Baseline(Client):
    def __init__(self, manager: Any, tokenizer: Any) -> None:
        self._manager = manager
        self._tokenizer = tokenizer

    async def chat(
        self,
        messages: list[dict[str, str]],
        *,
        min_prompt_tokens: int,
        output_tokens: int,
        on_text: Callable[[], None] = lambda: None,
    ) -> Reply:
        sent, request_id = time.perf_counter(), secrets.token_hex(8)
        prompt = self._tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        ended: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self._manager.register_result_handler(request_id, ended.set_result)
        self._manager.add_request(prompt, request_id, max_new_tokens=output_tokens)
        result = await ended
        if result.error or len(result.generated_tokens) != output_tokens:
            raise BenchmarkError(f"transformers gave {len(result.generated_tokens)} tokens: {result.error}")
        return Reply(
            text=self._tokenizer.decode(result.generated_tokens, skip_special_tokens=True),
            prompt_tokens=len(prompt),
            cached_tokens=0,
            output_tokens=output_tokens,
            arrivals=[time.perf_counter() - sent],
        )


@contextmanager
def baseline(folder: Path, tokenizer: Any, device: torch.device, dtype: torch.dtype) -> Iterator[Baseline]:
    """It keeps transformers' defaults, except that its use of a host's memory is bounded."""
    with device:
        model: Any = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=dtype).eval()
    bounded = ContinuousBatchingConfig(num_blocks=128, max_batch_tokens=512) if device.type == "cpu" else None
    greedy = GenerationConfig(do_sample=False, eos_token_id=-1)
    with model.continuous_batching_context_manager(greedy, continuous_batching_config=bounded) as manager:
        yield Baseline(manager, tokenizer)
