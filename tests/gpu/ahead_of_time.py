"""Compiles the Triton kernels for a GPU that is not there, and prints a line of JSON for each.

    python -m tests.gpu.ahead_of_time 90 [CASE ...]

A case calls the real launchers on meta tensors, and Triton specialises as it would on the card.
`scale` changes the batch and the length, which must compile nothing new on the same route. To
cover another kernel, add a case to CASES.
"""

import json
import re
import subprocess
import sys
import tempfile
from functools import partial
from unittest import mock

import torch
import triton
from fastcnn_kernels import routes, runtime

from fastcnn.backends import triton as backend
from fastcnn.backends.records import ConvInputs, LrnOptions, Network, Wanted
from fastcnn.backends.support import gpu
from fastcnn.backends.support.adam import AdamTables, RowHistory, StepConstants
from tests.gpu.absent import pretend_gpu
from tests.gpu.routes import taking

FLOAT, HALF, BFLOAT = torch.float32, torch.float16, torch.bfloat16
# Batches and lengths: ones, multiples of 16 or not, over 2^31 elements.
SCALES = [(128, 32), (1, 1), (50, 75), (16, 256), (3, 100_001), (40_000, 25_000)]
BIG, SMALL = (300, (2, 3, 4), 256), (150, (3, 4, 5), 100)


def empty(*shape, dtype=FLOAT):
    return torch.empty(shape, dtype=dtype, device="meta")


def sliced(*shape):
    """Ids or lengths that start at any multiple of 8 bytes, as a slice of a data set does."""
    return empty(shape[0] + 1, *shape[1:], dtype=torch.int64)[1:]


def conv_pool(
    model,
    stored,
    computed,
    scale,
    *,
    source="ids",
    conv1d=False,
    masked=False,
    forward=routes.DIRECT,
    route=routes.SCATTER,
):
    """`route` is the backward pass's, or None to leave that out."""
    dim, widths, filters = model
    shapes = [(filters, dim, k) if conv1d else (filters, 1, k, dim) for k in widths]
    weights = [empty(*shape, dtype=stored) for shape in shapes]
    biases, padding = [empty(filters, dtype=stored) for _ in widths], [0] * 2 * len(widths)
    ids = None if source == "floats" else sliced(*scale)
    table = empty(*(scale if ids is None else [1000]), dim, dtype=stored)
    inputs = ConvInputs(ids, table, table if source == "two tables" else None, weights, padding)
    lengths = sliced(scale[0]) if masked else None
    with (
        taking(route, forward, routes.BY_POSITION),
        mock.patch.object(routes, "SCRATCH_BYTES", 1 << 40),
    ):
        outputs = backend.conv_pool_forward(inputs, biases, lengths, computed, True)
        if route:
            wanted = Wanted("dense", -1, (True,) * len(widths), True)
            backend.conv_pool_backward(inputs, *outputs, wanted)


def exact_float32(scale):
    with mock.patch.object(gpu, "convolutions_use_tf32", lambda: False):
        torch.use_deterministic_algorithms(True)
        conv_pool(BIG, FLOAT, FLOAT, scale)
        torch.use_deterministic_algorithms(False)


def lrn(dtype, channels_last, pool, scale, *, channels=256, size=9, beta=0.75):
    batch, length = scale[0], scale[1] + pool
    x = empty(batch, *((length, channels) if channels_last else (channels, length)), dtype=dtype)
    options = LrnOptions(channels_last, pool, size, 1e-3, beta, 1.0)
    backend.lrn_backward(backend.lrn_forward(x, options), x, options)


def frozen(model, dtype, budget, scale):
    dim, widths, filters = model
    filter_bank = [empty(filters, 1, k, dim) for k in widths], [empty(filters) for _ in widths]
    head = empty(10, filters * len(widths)), empty(10)
    network = Network(empty(1000, dim), *filter_bank, [0] * 2 * len(widths), *head)
    backend.tabulate(network, empty(1000, dtype=torch.int64), budget, dtype)(sliced(*scale), None)


def adam(width, scale):
    table, history = empty(scale[1], width), RowHistory.create(scale[1], torch.device("meta"), 0)
    step = StepConstants(*[float(scale[0])] * len(StepConstants._fields))
    tables = AdamTables(table, table, table)
    backend.adam_rows(tables, sliced(scale[0]), empty(scale[0], width), history, step)


def misaligned(scale):
    """Parameters that are views of one flat buffer, as sharded training makes them."""
    with mock.patch(f"{__name__}.empty", lambda *shape, dtype=FLOAT: off_by_one(shape, dtype)):
        conv_pool(BIG, FLOAT, FLOAT, scale)


def off_by_one(shape, dtype):
    return torch.empty(torch.Size(shape).numel() + 1, dtype=dtype, device="meta")[1:].view(shape)


CASES = {
    "adam": partial(adam, 300),
    "tf32": partial(conv_pool, BIG, FLOAT, FLOAT),
    "by-token": partial(
        conv_pool, SMALL, FLOAT, FLOAT, forward=routes.DISTINCT, route=routes.BY_TOKEN
    ),
    "projected": partial(
        conv_pool, BIG, FLOAT, FLOAT, forward=routes.DISTINCT, route=routes.PROJECTED
    ),
    "exact-float32": exact_float32,
    "autocast": partial(
        conv_pool, SMALL, FLOAT, BFLOAT, conv1d=True, masked=True, route=routes.BY_POSITION
    ),
    "bfloat16": partial(
        conv_pool, BIG, BFLOAT, BFLOAT, forward=routes.DISTINCT, route=routes.BY_POSITION
    ),
    "float16-floats": partial(conv_pool, (96, (1, 3), 64), HALF, HALF, source="floats"),
    "two-tables": partial(conv_pool, SMALL, FLOAT, FLOAT, source="two tables"),
    "misaligned": misaligned,
    "lrn-first": partial(lrn, FLOAT, False, 0),
    "lrn-last": partial(lrn, BFLOAT, True, 0),
    "lrn-pool": partial(lrn, FLOAT, True, 3),
    "lrn-widest": partial(lrn, HALF, True, 2, channels=38, size=gpu.MAX_LRN_WINDOW, beta=0.6),
    "frozen": partial(frozen, BIG, HALF, 1 << 30),
    "frozen-in-part": partial(frozen, SMALL, FLOAT, 1 << 20),
}


def search_at_every_launch():
    """A `Kernel` keeps its first compiled code. Have Triton confirm that it suits later calls."""
    first = {}

    def call(kernel, programs, *arguments):
        if programs:
            compiled = kernel.function[(1,)](*arguments, enable_fp_fusion=True, **kernel.named)
            assert first.setdefault(kernel, compiled) is compiled, f"{compiled.name} is out of date"

    runtime.Kernel.__call__ = call


def describe(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    ptx = kernel.asm["ptx"]
    registers, stack = (int(re.search(rf"{name}:(\d+)", usage)[1]) for name in ("REG", "STACK"))
    declared = sum(map(int, re.findall(r"__local_depot\d+\[(\d+)\]", ptx)))  # for printf
    return {
        "kernel": kernel.name,
        "threads": 32 * kernel.metadata.num_warps,
        "registers": registers,
        "spilled": max(stack - declared, 0),
        "shared": kernel.metadata.shared,
        "asserts": "__assertfail" in ptx,
        "multiplies": "tt.dot" in kernel.asm["ttir"],
        "tensor_cores": sorted(set(re.findall(r"\b(wgmma\.mma_async|mma\.sync)\b", ptx))),
        "widest_access": max(map(_bytes, re.findall(r"\b(?:ld|st)\.global\S*", ptx)), default=0),
    }


def _bytes(instruction):
    vector, bits = re.search(r"(?:\.v(\d))?\.[bfsu](\d+)$", instruction).groups()
    return int(vector or 1) * int(bits) // 8


def main(capability, *names):
    kernels = pretend_gpu(int(capability))
    search_at_every_launch()
    for name in names or CASES:
        kernels.clear()
        for scale in SCALES:
            CASES[name](scale)
        for kernel in kernels:
            print(json.dumps({"case": name, **describe(kernel)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
