"""The routes, as an ASGI application."""

import base64
import hashlib
import re
from collections.abc import Awaitable, Callable, Collection, Mapping
from importlib import resources
from typing import Any

import anyio.to_thread
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from fastcnn.classifier import Classifier
from fastcnn.runtime.writing import json_bytes
from fastcnn.server import LOCAL_HOSTS, MAX_BYTES, MAX_TEXTS
from fastcnn.server.answers import Answers, Record
from fastcnn.server.queries import Query, parse_query, read_body

Endpoint = Callable[[Request], Awaitable[Response]]

_SMALL_BODY = 2048  # bytes; one text this short is answered sooner than a thread can be woken
_HEADERS = {"x-content-type-options": "nosniff"}


def _json(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(json_bytes(value), status, {**_HEADERS, **(headers or {})}, "application/json")


def _page() -> Response:
    """The browser is told to run the page's own script and style, and nothing else."""
    html = resources.files("fastcnn.server").joinpath("page.html").read_text("utf-8")
    policy = ["default-src 'none'", "connect-src 'self'", "img-src data:", "frame-ancestors 'none'"]
    for tag, content in re.findall(r"<(script|style)[^>]*>(.*?)</\1>", html, re.DOTALL):
        digest = base64.b64encode(hashlib.sha256(content.encode()).digest()).decode()
        policy.append(f"{tag}-src 'sha256-{digest}'")
    return HTMLResponse(html, headers={**_HEADERS, "content-security-policy": "; ".join(policy)})


async def _refusal(request: Request, error: Any) -> Response:
    message = error.detail
    if error.status_code == 404:
        message = "no such route; there are /predict, /explain, /model, /health and /"
    elif error.status_code == 405:
        message = f"this route takes {error.headers['Allow']}, not {request.method}"
    return _json({"error": message}, error.status_code, error.headers)


def _for_hosts(hosts: Collection[str], endpoint: Endpoint) -> Endpoint:
    """Any web site can point a name of its own at 127.0.0.1, and then read what answers there."""
    names = {host.lower().strip("[]") for host in hosts}

    async def checked(request: Request) -> Response:
        name = re.sub(r":\d+$", "", request.headers.get("host", "")).lower().strip("[]")
        if name not in names:
            raise HTTPException(403, f"the host name {name!r:.80} is not allowed; see --allow-host")
        return await endpoint(request)

    return checked


def create_app(
    classifier: Classifier,
    *,
    max_bytes: int = MAX_BYTES,
    max_texts: int = MAX_TEXTS,
    allowed_hosts: Collection[str] | None = LOCAL_HOSTS,
) -> Starlette:
    """What `fastcnn serve` runs, for another ASGI server or to mount in an application.

    Args:
        max_bytes, max_texts: the most that a request may hold.
        allowed_hosts: the names by which clients may call the server, or None for any.
    """
    answers = Answers(classifier)
    threads = anyio.CapacityLimiter(answers.threads)

    def fixed(response: Callable[[], Response]) -> Endpoint:
        async def endpoint(request: Request) -> Response:
            return response()

        return endpoint

    def answering(answer: Callable[[Query], list[Record]], *options: str) -> Endpoint:
        def respond(query: Query) -> Response:
            results = answer(query)
            return _json({"results": results} if query.is_list else results[0])

        async def endpoint(request: Request) -> Response:
            body = await read_body(request, max_bytes)
            query = parse_query(body, options, max_texts)
            if answers.are_quick and len(query.texts) == 1 and len(body) <= _SMALL_BODY:
                return respond(query)
            return await anyio.to_thread.run_sync(respond, query, limiter=threads)

        return endpoint

    def route(method: str, path: str, endpoint: Endpoint) -> Route:
        checked = endpoint if allowed_hosts is None else _for_hosts(allowed_hosts, endpoint)
        return Route(path, checked, methods=[method])

    about = {**answers.about(), "max_bytes": max_bytes, "max_texts": max_texts}
    routes = [
        route("POST", "/predict", answering(answers.predict, "top_k", "threshold")),
        route("POST", "/explain", answering(answers.explain, "label")),
        route("GET", "/model", fixed(lambda: _json(about))),
        route("GET", "/", fixed(_page)),
        # Under any name, since probes call it by an address that nobody knows in advance.
        Route("/health", fixed(lambda: _json({"status": "ok"}))),
    ]
    return Starlette(routes=routes, exception_handlers={HTTPException: _refusal})
