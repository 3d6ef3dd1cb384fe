"""How long each route's answers tend to be. Most callers send no `max_tokens`, or a huge one."""

from dataclasses import dataclass

from hotstage.router.scheduling.request import Request

PRIOR_TOKENS = 128
MEMORY_REQUESTS = 100


@dataclass(slots=True)
class _Mean:
    tokens: float = PRIOR_TOKENS
    requests: int = 1


class OutputLengths:
    def __init__(self) -> None:
        self._means: dict[str, _Mean] = {}

    def typical(self, route: str) -> int:
        return round(self._means.get(route, _Mean()).tokens)

    def expect(self, request: Request) -> int:
        if not request.stop_ids:  # It ignores EOS, and runs to its limit.
            return request.max_tokens
        return min(request.max_tokens, self.typical(request.route.name))

    def learn(self, request: Request, tokens: int) -> None:
        mean = self._means.setdefault(request.route.name, _Mean())
        if request.stop_ids:
            mean.requests = min(mean.requests + 1, MEMORY_REQUESTS)
            mean.tokens += (tokens - mean.tokens) / mean.requests
