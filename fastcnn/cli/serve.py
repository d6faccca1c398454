"""Serve a model over HTTP, with a page for trying it."""

import argparse
from importlib.util import find_spec

from fastcnn import server
from fastcnn.cli import options, output


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"expected a port from 0 to 65535, not {text!r}")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_arguments(parser)
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="0.0.0.0 lets other machines in (default: 127.0.0.1)")
    add("--port", type=_port, default=8000, help="0 takes a free one (default: 8000)")
    what = "a name by which clients or a proxy call the server; repeatable"
    add("--allow-host", action="append", default=[], metavar="NAME", help=what)
    for unit, limit in (("bytes", server.MAX_BYTES), ("texts", server.MAX_TEXTS)):
        what = f"the most {unit} in a request (default: {limit:,})"
        add(f"--max-{unit}", type=options.positive, default=limit, metavar="N", help=what)


def run(arguments: argparse.Namespace) -> None:
    if not all(map(find_spec, ("starlette", "uvicorn"))):
        raise ImportError("serve needs starlette and uvicorn: pip install starlette uvicorn")
    from fastcnn.server.app import create_app
    from fastcnn.server.listening import is_local, listen, make_server, url_of

    classifier = options.load_model(arguments)
    with listen(arguments.host, arguments.port) as listener:
        hosts = [*server.LOCAL_HOSTS, arguments.host, *arguments.allow_host]
        app = create_app(
            classifier,
            max_bytes=arguments.max_bytes,
            max_texts=arguments.max_texts,
            allowed_hosts=hosts if is_local(listener) or arguments.allow_host else None,
        )
        output.say(f"Serving {arguments.model} at {url_of(listener)} (Ctrl+C stops it)")
        if not is_local(listener):
            output.say("Anyone who can reach this address can use the model: there is no password")
        make_server(app).run([listener])
