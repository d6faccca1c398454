"""Forces and observes the ways in which the CPU kernels score windows."""

import platform
from contextlib import contextmanager

import pytest
import torch

ROUTES = ("projected", "direct", "copied", "screened")  # as in csrc/core/conv_pool/route.h


@contextmanager
def routes_taken(forced=None):
    """Gives a set that holds, afterwards, the routes that computed any features."""
    taken = set()
    torch.ops.fastcnn_cpu.start_route_probe(ROUTES.index(forced) if forced else -1)
    try:
        yield taken
    finally:
        bits = torch.ops.fastcnn_cpu.stop_route_probe()
        taken.update(route for index, route in enumerate(ROUTES) if bits >> index & 1)


def skip_unless_screening(target):
    lacks_vnni = target.level == "avx512" and not torch.cpu._is_vnni_supported()
    if platform.machine() != "x86_64" or lacks_vnni:
        pytest.skip("this processor does not screen")
