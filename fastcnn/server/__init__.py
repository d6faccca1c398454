"""A model behind HTTP: JSON routes and a page. Only its submodules need the `serve` extra."""

MAX_BYTES = 1_000_000  # in a request's body, by default
MAX_TEXTS = 1000  # in a request, by default
MAX_LABELS = 100_000  # in an answer: texts times top_k
BODY_SECONDS = 30
MAX_CONNECTIONS = 1000
LOCAL_HOSTS = ("localhost", "127.0.0.1", "::1")
