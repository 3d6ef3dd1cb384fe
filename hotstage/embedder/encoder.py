"""Turns token ids into vectors, on the CPU."""

import asyncio
import contextlib
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModel
from transformers.utils.logging import disable_progress_bar

from hotstage.config.settings import Embedding
from hotstage.engine.weights.identity import identity_of_folder
from hotstage.errors import SetupError


class Encoder:
    """The embedding model with its pooling, run by transformers on a thread of its own."""

    def __init__(self, embedding: Embedding) -> None:
        self._embedding = embedding
        disable_progress_bar()
        self._model = AutoModel.from_pretrained(
            embedding.folder, dtype=torch.float32, use_safetensors=True, trust_remote_code=False
        )
        self._check_weights()
        # A thread cannot take back the priority that it gave up, so there are two.
        self._thread = ThreadPoolExecutor(1, "embed")
        self._idle_thread = ThreadPoolExecutor(1, "embed-idle", initializer=_use_only_idle_time)

    async def encode(self, inputs: list[list[int]], in_idle_time: bool) -> NDArray[np.float32]:
        thread = self._idle_thread if in_idle_time else self._thread
        return await asyncio.get_running_loop().run_in_executor(thread, self._encode, inputs)

    def _check_weights(self) -> None:
        embedding = self._embedding
        if (found := identity_of_folder(embedding.folder)) != embedding.weights:
            raise SetupError(
                f"The weights in {embedding.folder} are {found}, not the {embedding.weights} that "
                f"{embedding.served_name} was started with. Put the earlier files back, or "
                "restart the cluster to serve the new ones."
            )
        for name, weight in self._model.named_parameters():
            if not weight.isfinite().all():
                raise SetupError(
                    f"The weight {name} of {embedding.served_name} holds NaN or infinity. "
                    "Download the model again."
                )

    @torch.inference_mode()
    def _encode(self, inputs: list[list[int]]) -> NDArray[np.float32]:
        lengths = torch.tensor([len(ids) for ids in inputs])
        padding_id = self._model.config.pad_token_id or 0
        rows = [torch.tensor(ids) for ids in inputs]
        ids = pad_sequence(rows, batch_first=True, padding_value=padding_id)
        is_token = torch.arange(ids.shape[1]) < lengths[:, None]
        states = self._model(input_ids=ids, attention_mask=is_token.long()).last_hidden_state
        vectors = self._pool(states, is_token, lengths)
        if self._embedding.normalize:
            vectors = torch.nn.functional.normalize(vectors, dim=1)
        return np.ascontiguousarray(vectors.numpy())

    def _pool(self, states: Tensor, is_token: Tensor, lengths: Tensor) -> Tensor:
        """states: [inputs, tokens, dimensions]; is_token: [inputs, tokens]; lengths: [inputs]."""
        match self._embedding.pooling:
            case "mean":
                return (states * is_token[:, :, None]).sum(dim=1) / lengths[:, None]
            case "cls":
                return states[:, 0]
            case "lasttoken":
                return states[torch.arange(len(states)), lengths - 1]


def _use_only_idle_time() -> None:
    """On Linux, lets any other thread preempt this one and those that it starts."""
    if hasattr(os, "SCHED_IDLE"):
        with contextlib.suppress(OSError):  # Some sandboxes know no such policy.
            os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
