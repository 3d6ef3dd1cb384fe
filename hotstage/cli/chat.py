"""`hotstage chat`."""

import asyncio
import contextlib
import readline  # noqa: F401  # Gives `input` line editing and a history.
import sys
import time

import aiohttp

from hotstage.client import RefusedError, base_url, key_headers, needs_a_key, stream_events
from hotstage.errors import SetupError

TIMEOUT = aiohttp.ClientTimeout(sock_connect=5, sock_read=600)
# Small models ramble at the API's default temperature of 1, and loop at a low one.
SAMPLING = {"temperature": 0.6, "top_p": 0.9, "frequency_penalty": 0.3}
Messages = list[dict[str, str]]


def converse(typed_url: str, only_message: str | None, max_tokens: int) -> None:
    url = base_url(typed_url)
    if only_message is not None:
        try:
            _ask(url, [{"role": "user", "content": only_message}], max_tokens)
        except RefusedError as error:
            raise SetupError(str(error)) from None
        return

    print("Ctrl-C stops an answer, and Ctrl-D ends the chat.", file=sys.stderr)
    history: Messages = []
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            if message := input("> ").strip():
                history = _take_turn(url, history, message, max_tokens)
    print()


def _take_turn(url: str, history: Messages, message: str, max_tokens: int) -> Messages:
    """The history with this turn added, or as it was if the turn came to nothing."""
    asked = [*history, {"role": "user", "content": message}]
    try:
        return [*asked, {"role": "assistant", "content": _ask(url, asked, max_tokens)}]
    except RefusedError as error:
        if history and error.code == "context_length_exceeded":
            print("[the context is full, so the oldest turn is forgotten]", file=sys.stderr)
            return _take_turn(url, history[2:], message, max_tokens)
        print(f"error: {error}", file=sys.stderr)
    except KeyboardInterrupt:
        print()
    return history


def _ask(url: str, messages: Messages, max_tokens: int | None) -> str:
    try:
        return asyncio.run(_print_answer(url, messages, max_tokens))
    except RefusedError as error:
        if error.code == "invalid_api_key":
            raise needs_a_key(url) from None
        if max_tokens and str(error).startswith("max_tokens:"):
            return _ask(url, messages, max_tokens=None)  # The rest of the context is less.
        raise
    except aiohttp.ClientConnectorCertificateError:
        raise SetupError(
            f"The certificate of {url} is not trusted for that name. Check the name, or set "
            "SSL_CERT_FILE to the certificate of its authority."
        ) from None
    except aiohttp.ClientPayloadError:
        print()
        raise SetupError(
            f"{url} stopped in the middle of the answer. Is it still running?"
        ) from None
    except (aiohttp.ClientError, TimeoutError):
        raise SetupError(
            f"No answer from {url}. Start `hotstage serve`, or give its address with --url."
        ) from None


async def _print_answer(url: str, messages: Messages, max_tokens: int | None) -> str:
    answer = ""
    times = []
    tokens = 0
    is_cut_off = False
    body = {"messages": messages, "max_tokens": max_tokens} | SAMPLING
    async with aiohttp.ClientSession(timeout=TIMEOUT, headers=key_headers()) as http:
        sent_at = time.perf_counter()
        async for event in stream_events(http, f"{url}/v1/chat/completions", body):
            if event["choices"]:
                times.append(time.perf_counter())
                text = event["choices"][0]["delta"].get("content") or ""
                print(text, end="", flush=True)
                answer += text
                is_cut_off = event["choices"][0]["finish_reason"] == "length"
            else:
                tokens = event["usage"]["completion_tokens"]
    print()
    figures = [f"first token {(times[0] - sent_at) * 1000:.0f} ms", f"{tokens} tokens"]
    if len(times) > 1:
        figures.append(f"{(tokens - 1) / (times[-1] - times[0]):.1f} tokens/s")
    if is_cut_off:
        cure = "; raise --max-tokens for more" if tokens == max_tokens else " by the server's limit"
        figures.append(f"cut off{cure}")
    print(f"[{', '.join(figures)}]", file=sys.stderr)
    return answer
