"""Compiles the Triton kernels for a GPU that is not there, and prints a line of JSON for each.

    python -m tests.gpu.ahead_of_time 90 [CASE ...]

A case calls the real launchers on meta tensors, and Triton specialises as it would on the card.
`scale` changes the batch and the length, which must compile nothing new. To cover another kernel,
add a case to CASES.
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
from fastcnn_kernels import runtime
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from fastcnn.backends import gpu
from fastcnn.backends import triton as backend
from fastcnn.backends.adam import RowMarks, StepConstants
from fastcnn.backends.interface import Network

FLOAT, HALF, BFLOAT = torch.float32, torch.float16, torch.bfloat16
# Batches and lengths: ones, multiples of 16 or not, both backward routes, over 2^31 elements.
SCALES = [(128, 32), (1, 1), (50, 75), (16, 256), (3, 100_001), (40_000, 25_000)]
BIG, SMALL = (300, (2, 3, 4), 256), (150, (3, 4, 5), 100)


def empty(*shape, dtype=FLOAT):
    return torch.empty(shape, dtype=dtype, device="meta")


def sliced(*shape):
    """Ids or lengths that start at any multiple of 8 bytes, as a slice of a data set does."""
    return empty(shape[0] + 1, *shape[1:], dtype=torch.int64)[1:]


def conv_pool(model, stored, computed, scale, *, source="ids", conv1d=False, masked=False):
    dim, widths, filters = model
    shapes = [(filters, dim, k) if conv1d else (filters, 1, k, dim) for k in widths]
    weights = [empty(*shape, dtype=stored) for shape in shapes]
    biases, padding = [empty(filters, dtype=stored) for _ in widths], [0] * 2 * len(widths)
    ids = None if source == "floats" else sliced(*scale)
    table = empty(*(scale if ids is None else [1000]), dim, dtype=stored)
    inputs = (ids, table, table if source == "two tables" else None, weights)
    lengths = sliced(scale[0]) if masked else None
    outputs = backend.conv_pool_forward(*inputs, biases, lengths, padding, computed)
    backend.conv_pool_backward(*outputs, *inputs, padding, -1, "dense", [True] * len(widths), True)


def exact_float32(scale):
    with mock.patch.object(gpu, "allows_tf32", lambda: False):
        torch.use_deterministic_algorithms(True)
        conv_pool(BIG, FLOAT, FLOAT, scale)
        torch.use_deterministic_algorithms(False)


def lrn(dtype, channels_last, pool, scale, *, channels=256, size=9, beta=0.75):
    batch, length = scale[0], scale[1] + pool
    x = empty(batch, *((length, channels) if channels_last else (channels, length)), dtype=dtype)
    options = (channels_last, pool, size, 1e-3, beta, 1.0)
    backend.lrn_backward(backend.lrn_forward(x, *options), x, *options)


def frozen(model, dtype, budget, scale):
    dim, widths, filters = model
    filter_bank = [empty(filters, 1, k, dim) for k in widths], [empty(filters) for _ in widths]
    head = empty(10, filters * len(widths)), empty(10)
    network = Network(empty(1000, dim), *filter_bank, [0] * 2 * len(widths), *head)
    backend.tabulate(network, empty(1000, dtype=torch.int64), budget, dtype)(sliced(*scale), None)


def adam(width, scale):
    table, marks = empty(scale[1], width), RowMarks.create(scale[1], torch.device("meta"), 0)
    step = StepConstants(*[float(scale[0])] * len(StepConstants._fields))
    backend.adam_rows(table, table, table, sliced(scale[0]), empty(scale[0], width), marks, step)


CASES = {
    "adam": partial(adam, 300),
    "tf32": partial(conv_pool, BIG, FLOAT, FLOAT),
    "exact-float32": exact_float32,
    "autocast": partial(conv_pool, SMALL, FLOAT, BFLOAT, conv1d=True, masked=True),
    "bfloat16": partial(conv_pool, BIG, BFLOAT, BFLOAT),
    "float16-floats": partial(conv_pool, (96, (1, 3), 64), HALF, HALF, source="floats"),
    "two-tables": partial(conv_pool, SMALL, FLOAT, FLOAT, source="two tables"),
    "lrn-first": partial(lrn, FLOAT, False, 0),
    "lrn-last": partial(lrn, BFLOAT, True, 0),
    "lrn-pool": partial(lrn, FLOAT, True, 3),
    "lrn-widest": partial(lrn, HALF, True, 2, channels=38, size=gpu.MAX_LRN_WINDOW, beta=0.6),
    "frozen": partial(frozen, BIG, HALF, 1 << 30),
    "frozen-in-part": partial(frozen, SMALL, FLOAT, 1 << 20),
}


def changes(argument):
    """What another call could pass in this argument's place."""
    if type(argument) is int:
        return [1, 16, 17]
    if type(argument) is tuple:
        return [(*argument[:-1], last) for last in changes(argument[-1])]
    if torch.is_tensor(argument):
        aligned = empty(2, dtype=argument.dtype)
        return [aligned, aligned[1:], empty(1, dtype=torch.int8), None]
    return []


def check_variants(function, arguments):
    """Calls that `runtime.launch` sends to one compiled kernel must be alike to Triton too."""
    bind, seen = function.device_caches[0][-1], {}
    for i, argument in enumerate(arguments):
        for changed in [argument, *changes(argument)]:
            call = (*arguments[:i], changed, *arguments[i + 1 :])
            ours, theirs = tuple(runtime.variant(function, call)), bind(*call)[1]
            assert seen.setdefault(ours, theirs) == theirs, f"{function}: {function.arg_names[i]}"


def pretend_gpu(capability):
    """Make launches compile for this capability and not run. Returns the kernels, as they come."""
    driver = mock.Mock()
    driver.get_current_device.return_value = driver.get_current_stream.return_value = 0
    driver.get_current_target.return_value = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(driver)
    kernels, run = {}, JITFunction.run

    def compile_only(function, *arguments, warmup, **options):
        kernel = run(function, *arguments, warmup=True, **options)
        kernels[kernel.hash] = kernel
        check_variants(function, arguments)
        return mock.MagicMock()

    JITFunction.run = compile_only
    return kernels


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
    for name in names or CASES:
        kernels.clear()
        CASES[name](SCALES[0])
        first = set(kernels)
        for scale in SCALES[1:]:
            CASES[name](scale)
        for key, kernel in kernels.items():
            print(json.dumps({"case": name, **describe(kernel), "recompiled": key not in first}))


if __name__ == "__main__":
    main(*sys.argv[1:])
