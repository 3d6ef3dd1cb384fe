"""Asks the same questions over and over, and notices an answer that is not the first one."""

import random
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from typing import Any

from hotstage.config.policy.types import BATCH, INTERACTIVE
from hotstage.errors import SetupError
from hotstage.tools.load.calls import Call
from hotstage.tools.load.generator import Run
from hotstage.tools.load.http import HttpServer

SCHEMA = {"type": "array", "items": {"enum": ["red", "green", "blue"]}, "minItems": 100}
SAMPLED = {"temperature": 1.0, "seed": 7}
KINDS: list[dict[str, Any]] = [
    {},
    SAMPLED,
    SAMPLED | {"n": 2},
    SAMPLED | {"logprobs": True, "top_logprobs": 2},
    SAMPLED | {"frequency_penalty": 0.5},
    SAMPLED
    | {
        "ignore_eos": False,
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}},
    },
]
# A call's part gives it the same prompt each time, and names its kind.
CALLS = {
    route: [
        Call(
            at_s=0,
            prompt_tokens=first + 12 * kind,
            output_tokens=64,
            route=route,
            part_ids=(kind,),
            part_tokens=1000,
        )
        for kind in range(len(KINDS))
    ]
    for route, first in ((INTERACTIVE, 40), (BATCH, 90))
}

Answer = dict[int, list[Any]]  # Each choice's tokens.


class Witness(HttpServer):
    def __init__(self, url: str) -> None:
        super().__init__(url)
        self.routes = list(CALLS)
        self.compared = self.differing = 0  # Tokens.
        self._calm: dict[tuple[str, int], Answer] = {}

    async def hear_calm_answers(self) -> None:
        self.model = await self.first_model()
        for call in (*CALLS[INTERACTIVE], *CALLS[BATCH]):
            if (reply := await Run(self).ask(call)).ending != "finished":
                raise SetupError(f"A request failed with nothing amiss: {reply.error}")

    async def whole_status(self) -> dict[str, Any]:
        if status := await self.status():
            return status
        raise SetupError("The router no longer answers.")

    def request(self, call: Call, salt: str) -> tuple[str, dict[str, Any]]:
        path, body = super().request(call, salt=call.route)
        return path, body | KINDS[call.part_ids[0]]

    async def events(self, call: Call, salt: str) -> AsyncIterator[dict[str, Any]]:
        key = call.route, call.prompt_tokens
        calm = self._calm.get(key)
        answer: Answer = defaultdict(list)
        async for event in super().events(call, salt):
            for choice in event["choices"]:
                token = choice["delta"].get("content"), choice["logprobs"], choice["finish_reason"]
                if not any(token):
                    continue  # A choice may open with a blank event, if a later one is ahead of it.
                so_far = answer[choice["index"]]
                so_far.append(token)
                if calm:
                    self.compared += 1
                    self.differing += calm[choice["index"]][len(so_far) - 1 :][:1] != [token]
            yield event
        self._calm.setdefault(key, answer)


def calls_for_ever(route: str, seed: int) -> Iterator[Call]:
    rng = random.Random(seed)
    while True:
        yield rng.choice(CALLS[route])
