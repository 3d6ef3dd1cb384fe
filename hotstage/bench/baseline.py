"""Times `transformers.generate` on the engine benchmark's work."""

import copy
import time
import warnings
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import transformers

DECODE_STEPS = 4


class Baseline:
    def __init__(self, folder: Path, dtype: str, prompt_ids: list[int]) -> None:
        # Its new name is unknown to older versions.
        warnings.filterwarnings("ignore", message="`past_key_values` is deprecated")
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self._model: Any = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
        self._prompt = torch.tensor([prompt_ids])
        with torch.no_grad():
            self._cache = self._model(self._prompt[:, :-1]).past_key_values

    def prefill_seconds(self) -> float:
        started_at = time.perf_counter()
        return self._generate(self._prompt, tokens=1)[0] - started_at

    def decode_seconds(self, sequences: int) -> float:
        """Its best step, with the prompt already in each sequence's cache."""
        cache = copy.deepcopy(self._cache)
        cache.batch_repeat_interleave(sequences)
        prompts = self._prompt.repeat(sequences, 1)
        times = self._generate(prompts, tokens=DECODE_STEPS + 1, past_key_values=cache)
        return min(later - earlier for earlier, later in pairwise(times))

    def _generate(self, prompts: torch.Tensor, tokens: int, **options: Any) -> list[float]:
        """When each token's logits were ready."""
        times = []

        def note_time(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            times.append(time.perf_counter())
            return scores

        self._model.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            max_new_tokens=tokens,
            eos_token_id=None,
            do_sample=False,
            logits_processor=[note_time],
            **options,
        )
        return times
