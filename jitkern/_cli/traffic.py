"""`jitkern traffic`: the requests that a recording of a language model's server should see.

An engine's own warm-up turns every option on at once, but each option alone may be another kernel.
Prompts are token ids, so that their lengths are exact with any tokenizer.
"""

import json
import os
import random
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from jitkern._base.errors import JitkernError
from jitkern._cli.options import AsJson, BadUsage
from jitkern._cli.output import print_counts, tell

_OPTIONS: list[dict[str, Any]] = [
    {"temperature": 0},
    {"temperature": 0.7},
    {"temperature": 0.7, "seed": 1},
    {"top_p": 0.9},
    {"top_k": 40},
    {"top_p": 0.9, "top_k": 40},
    {"min_p": 0.05},
    {"presence_penalty": 0.5, "frequency_penalty": 0.5, "repetition_penalty": 1.1},
    {"min_tokens": 2},
    *({"logit_bias": {str(100 + n): 1 for n in range(count)}} for count in (1, 5)),
    *({"logprobs": count} for count in (0, 1, 5, 20)),
    {"logprobs": 1, "echo": True},
    {"n": 8, "top_p": 0.9},
    {"response_format": {"type": "json_object"}},
]
_NEW_TOKENS = 3
_TIMEOUT = 900  # a recording compiles as it goes


def requests(max_batch: int, max_prompt: int) -> Iterator[tuple[int, int, dict[str, Any]]]:
    """Each one's count of prompts, their length and its options."""
    for options in _OPTIONS:
        # Triton tells 1, a multiple of 16 and any other number apart.
        yield from (
            (min(batch, max_batch), min(9, max_prompt), options) for batch in (1, 3, 16, 19)
        )
    yield from ((batch, min(5, max_prompt), _OPTIONS[0]) for batch in _sizes(max_batch))
    yield from ((1, length, _OPTIONS[0]) for length in _sizes(max_prompt))


def _sizes(largest: int) -> list[int]:
    """Each power of two, and an odd size between it and the next."""
    powers = [1 << n for n in range(largest.bit_length())]
    return sorted({min(size, largest) for n in powers for size in (n, 3 * n // 2 | 1, largest)})


def traffic(
    url: Annotated[str, typer.Argument(help="Such as http://localhost:8000.")],
    model: Annotated[
        str | None, typer.Option(help="By default, the first that the server lists.")
    ] = None,
    max_batch: Annotated[
        int, typer.Option(min=1, max=1 << 14, help="The most prompts in one request.")
    ] = 256,
    max_prompt: Annotated[
        int, typer.Option(min=1, max=1 << 24, help="The most tokens in one prompt.")
    ] = 8192,
    as_json: AsJson = False,
) -> None:
    """Send an OpenAI-style server each sampling option and size, for a recording to see."""
    if not (url := url.strip()).lower().startswith(("http://", "https://")):
        raise BadUsage(f"the server must be a URL such as http://localhost:8000, not {url!r:.80}")
    api = url.rstrip("/").removesuffix("/v1") + "/v1"
    listed = _ask(f"{api}/models")
    if isinstance(listed, str) or not (models := listed.get("data")):
        raise JitkernError(f"{api}/models lists no model: {listed!s:.300}")
    about = next((one for one in models if one.get("id") == model), models[0])
    longest = min(max_prompt, (about.get("max_model_len") or 1 << 30) - _NEW_TOKENS - 1)
    counts, tokens = {"served": 0, "refused": 0}, random.Random(0)
    for batch, length, options in requests(max_batch, longest):
        prompts = [tokens.choices(range(100, 1000), k=length) for _ in range(batch)]
        body = {"model": model or about["id"], "prompt": prompts, "max_tokens": _NEW_TOKENS}
        is_refused = isinstance(reply := _ask(f"{api}/completions", body | options), str)
        counts["refused" if is_refused else "served"] += 1
        if is_refused:
            tell(f"{batch} prompts of {length} tokens with {json.dumps(options)}: {reply}")
    print_counts(counts, url, as_json)
    if not counts["served"]:
        raise typer.Exit(1)


def _ask(url: str, body: object = None) -> dict[str, Any] | str:
    """The reply, or why the server will not take such a request."""
    from http.client import HTTPException
    from urllib.request import HTTPError, Request, urlopen

    request = Request(url, None if body is None else json.dumps(body).encode())
    request.add_header("Content-Type", "application/json")
    if key := os.environ.get("OPENAI_API_KEY"):
        request.add_unredirected_header("Authorization", f"Bearer {key}")
    try:
        with urlopen(request, timeout=_TIMEOUT) as reply:
            return dict(json.load(reply))
    except HTTPError as error:
        cause = f"HTTP {error.code}: {error.read(300).decode(errors='replace')}"
        if error.code in (400, 422):
            return cause
    except (HTTPException, OSError, TypeError, ValueError) as error:
        cause = str(getattr(error, "reason", error))
    raise JitkernError(f"{url} failed: {cause}")
