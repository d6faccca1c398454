"""Forces and observes the ways in which the CPU kernels score windows."""

import platform
from contextlib import contextmanager

import pytest
import torch

from fastcnn.backends import cpu
from fastcnn.backends.support.matrix_units import bfloat16_speedup

# As in csrc/core/conv_pool/route.h.
FLOAT_ROUTES = (
    "projected",
    "direct",
    "copied",
    "screened",
    "screened in tiles",
    "screened in bfloat16",
)
ROUTES = (*FLOAT_ROUTES, "bfloat16", "product gradients")
AMX = 8


@contextmanager
def matrix_units(speedup=AMX):
    """Pretends that the processor has such units. PyTorch's product runs without them too."""
    torch.ops.fastcnn_cpu.set_bfloat16_speedup(speedup)
    try:
        yield
    finally:
        torch.ops.fastcnn_cpu.set_bfloat16_speedup(bfloat16_speedup(cpu.level))


@contextmanager
def routes_taken(forced=None, speedup=AMX):
    """Gives a set that holds, afterwards, the routes that computed anything."""
    taken = set()
    torch.ops.fastcnn_cpu.start_route_probe(ROUTES.index(forced) if forced else -1)
    try:
        with matrix_units(speedup):
            yield taken
    finally:
        bits = torch.ops.fastcnn_cpu.stop_route_probe()
        taken.update(route for index, route in enumerate(ROUTES) if bits >> index & 1)


def skip_unless_screening(target):
    lacks_vnni = target.level == "avx512" and not torch.cpu._is_vnni_supported()
    if platform.machine() != "x86_64" or lacks_vnni:
        pytest.skip("this processor does not screen")
