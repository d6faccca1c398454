"""Looks in the H100's machine code for a race that no emulation of the kernels could show.

    python -m tests.gpu.hopper_race WIDTH ...

Hopper's matrix instruction, HGMMA, runs in the background. If its left operand is in registers,
Triton before 3.9 may reuse them too soon (triton-lang/triton issues 9433 and 11781). So ours must
all be in shared memory. This compiles each product with the Triton on the path, and prints a line
of JSON for each. The last is a product that rounds its operand, to show that such a one is found.
"""

import json
import re
import subprocess
import sys
import tempfile
from itertools import product

import triton
import triton.language as tl
from fastcnn_kernels import routes, runtime

from tests.gpu.absent import pretend_gpu
from tests.gpu.ahead_of_time import BFLOAT, FLOAT, conv_pool, empty, frozen


@triton.jit
def rounding_product(result, x, y):
    at = 64 * tl.arange(0, 64)[:, None] + tl.arange(0, 64)[None, :]
    sums = tl.zeros((64, 64), tl.float32)
    for step in range(0, 8 << 12, 1 << 12):
        sums = tl.dot(tl.load(x + step + at).to(tl.bfloat16), tl.load(y + step + at), sums)
    tl.store(result + at, sums)


def disassemble(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.nvdisasm.path, "--print-code", cubin.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def products(dim):
    """Calls that between them reach every way in which an operand gets to a product."""
    scale, one, several = (4, 40), (dim, (3,), 64), (dim, (2, 3, 4), 256)
    for model, computed in product([one, several], [FLOAT, BFLOAT]):
        conv_pool(model, FLOAT, computed, scale, forward=routes.DISTINCT, route=None)
    conv_pool(several, FLOAT, FLOAT, scale, source="floats", route=None)
    frozen(several, FLOAT, 1 << 30, scale)


def report(kernels, width):
    while kernels:
        kernel = kernels.pop()
        left_operands = re.findall(r"HGMMA\S* \w+, (\w+)", disassemble(kernel))
        row = {"triton": triton.__version__, "width": width, "kernel": kernel.name}
        row["products"] = len(left_operands)
        print(json.dumps({**row, "in_registers": sum(x != "gdesc" for x in left_operands)}))


def main(*widths):
    kernels, compile_kernel = pretend_gpu(90), runtime.Kernel._compile
    # Only products have a number of stages.
    runtime.Kernel._compile = lambda k, *call: "num_stages" in k.named and compile_kernel(k, *call)
    for width in map(int, widths):
        products(width)
        report(kernels, width)
    runtime.Kernel(rounding_product, num_stages=3)(1, empty(1), empty(1), empty(1, dtype=BFLOAT))
    report(kernels, 64)


if __name__ == "__main__":
    main(*sys.argv[1:])
