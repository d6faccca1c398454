"""A real server on a free port of this machine, and a client for it."""

import contextlib
import http.client
import json
import threading

from fastcnn.server.app import create_app
from fastcnn.server.listening import listen, make_server


@contextlib.contextmanager
def serving(classifier, **options):
    """Gives the port."""
    server = make_server(create_app(classifier, **options))
    with listen("127.0.0.1", 0) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        port = listener.getsockname()[1]
        thread.start()
        try:
            call(port, "/health")
            yield port
        finally:
            server.should_exit = True
            thread.join()


def call(port, path, query=None, *, body=None, headers=()):
    """The status and the JSON answer. With a query or a body it is a POST."""
    body = body if query is None else json.dumps(query)
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as client:
        client.request("GET" if body is None else "POST", path, body, dict(headers))
        response = client.getresponse()
        assert response.headers["content-type"] == "application/json"
        return response.status, json.loads(response.read().decode())
