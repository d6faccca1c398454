"""Makes the GPU backend take a given route, for the tests and the benchmarks."""

from contextlib import contextmanager
from unittest import mock

from fastcnn_kernels import routes

from fastcnn.backends.support import gpu

FORWARD = (routes.DIRECT, routes.DISTINCT)
ALL = (routes.SCATTER, routes.BY_POSITION, routes.BY_TOKEN, routes.PROJECTED)


@contextmanager
def taking(*wanted):
    """Take the first of these routes that a call allows. Yields the list of those chosen."""
    taken, cheapest = [], routes.cheapest

    def choose(prices):
        taken.append(next((route for route in wanted if route in prices), cheapest(prices)))
        return taken[-1]

    _forget_choices()
    try:
        with mock.patch.object(routes, "cheapest", choose):
            yield taken
    finally:
        _forget_choices()


def _forget_choices():
    for launcher, _ in gpu.known.values():
        if hasattr(route := getattr(launcher, "route", None), "cache_clear"):
            route.cache_clear()
