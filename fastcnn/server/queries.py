"""Reading a request's body, within limits, and naming what is wrong with it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import anyio
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from fastcnn.runtime.labels import Label
from fastcnn.server import BODY_SECONDS

_JSON_NAMES = {str: "a string", list: "a list", dict: "an object", type(None): "null"}


@dataclass(frozen=True)
class Query:
    texts: list[str]
    is_list: bool  # whether it came as "texts", and so is answered with a list
    top_k: int | None
    threshold: float | None
    label: Label | None


async def read_body(request: Request, max_bytes: int) -> bytearray:
    def check(size: int) -> None:
        if size > max_bytes:
            raise HTTPException(413, f"the body is over the limit of {max_bytes:,} bytes")

    check(int(request.headers.get("content-length", 0)))
    body = bytearray()
    try:
        with anyio.fail_after(BODY_SECONDS):
            async for part in request.stream():
                check(len(body) + len(part))
                body += part
    except TimeoutError:
        raise HTTPException(408, f"the body did not arrive within {BODY_SECONDS} seconds") from None
    except ClientDisconnect:
        raise HTTPException(400, "the connection closed before the body's end") from None
    return body


def _wrong(name: str, wanted: str, value: Any) -> HTTPException:
    found = _JSON_NAMES.get(type(value)) or json.dumps(value)[:40]
    return HTTPException(400, f"{name} must be {wanted}, not {found}")


def parse_query(body: bytearray, options: Sequence[str], max_texts: int) -> Query:
    """`options` are the fields that the route takes beside the texts."""
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise HTTPException(400, f"the body is not JSON in UTF-8: {error}") from None
    if not isinstance(fields, dict):
        raise _wrong("the body", 'an object such as {"text": "..."}', fields)
    known = ["text", "texts", *options]
    for name in fields:
        if name not in known:
            raise HTTPException(400, f"unknown field {name[:40]!r}; use {', '.join(known)}")
    is_list = "texts" in fields
    if is_list == ("text" in fields):
        raise HTTPException(400, "give either text, a string, or texts, a list of strings")
    texts = fields["texts"] if is_list else [fields["text"]]
    if not isinstance(texts, list):
        raise _wrong("texts", "a list of strings", texts)
    if len(texts) > max_texts:
        raise HTTPException(413, f"{len(texts):,} texts are over the limit of {max_texts:,}")
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise _wrong(f"texts[{index}]" if is_list else "text", "a string", text)
    top_k, label = fields.get("top_k"), fields.get("label")
    if top_k is not None and (type(top_k) is not int or top_k < 1):
        raise _wrong("top_k", "a whole number from 1", top_k)
    threshold = fields.get("threshold")
    if threshold is not None and not (type(threshold) in (int, float) and 0 <= threshold <= 1):
        raise _wrong("threshold", "a number from 0 to 1", threshold)
    if not isinstance(label, Label | None):
        raise _wrong("label", "one of the model's labels", label)
    return Query(texts, is_list, top_k, threshold, label)
