"""Looks in the H100's machine code for a race that no emulation of the kernels could show.

    python -m tests.gpu.hopper_race [--unguarded] [WIDTH ...]

Hopper's matrix instruction, HGMMA, runs in the background. If its left operand is in registers,
they must keep their values until a WARPGROUP.DEPBAR has waited for it. Triton before 3.9 may reuse
them sooner. This compiles each product of ours with the Triton on the path, and prints a line of
JSON for each. `--unguarded` leaves our remedy out, to show that the race is found.
"""

import argparse
import json
import re
import subprocess
import tempfile
from itertools import product
from typing import NamedTuple

WIDTHS = (16, 32, 64, 150, 300, 768)
_LINE = re.compile(r"^(\.L_x_\d+):|^\s+/\*\w+\*/\s+(@\S+ +)?([A-Z][\w.]*) *([^;]*);", re.MULTILINE)
_OPERAND_REGISTERS = 4
_OLDEST = 8  # no wait leaves more groups than this running
_ONLY_READ = re.compile(r"ST|RED|R2UR|R2P|BAR|WARPSYNC|RET|BRX|CALL|LDGSTS|NANOSLEEP")
_RESULT_SIZES = {r"\.128|M88\.4|MT88\.4": 4, r"\.64|\.WIDE|88\.2|^CS2R$|^D[A-Z]+|\.F64|^I2F.*64": 2}


class Instruction(NamedTuple):
    guard: str
    name: str
    operands: list[str]

    def register(self, index):
        found = re.fullmatch(r"-?R(\d+)(\.reuse)?", self.operands[index])
        return found and int(found[1])

    def writes(self):
        """The result is the first operand that is not a predicate, unless all results are."""
        if self.guard == "@!PT" or _ONLY_READ.match(self.name):
            return range(0)
        follows_predicate = re.match("SHFL|ATOM|LOP3", self.name) and self.operands[0][0] == "P"
        if (first := self.register(1 if follows_predicate else 0)) is None:
            return range(0)
        if shape := re.match(r"HGMMA\.64x(\d+)", self.name):
            return range(first, first + int(shape[1]) // 2)
        sizes = [size for pattern, size in _RESULT_SIZES.items() if re.search(pattern, self.name)]
        return range(first, first + max(sizes, default=1))


def parse(listing):
    """The instructions, and for each the ones that can run next."""
    code, labels = [], {}
    for label, guard, name, operands in _LINE.findall(listing):
        if label:
            labels[label] = len(code)
        else:
            code.append(Instruction(guard.strip(), name, operands.strip().split(", ")))
    following = []
    for at, (guard, name, operands) in enumerate(code):
        jumps = name.startswith("BRA")
        targets = [labels[re.search(r"\.L_x_\d+", operands[-1])[0]]] if jumps else []
        ends = (jumps and len(operands) == 1) or name.startswith(("EXIT", "RET"))
        following.append(targets + ([at + 1] if (guard or not ends) and at + 1 < len(code) else []))
    return code, following


def races(listing):
    """From each HGMMA, follow every path until a wait covers it, looking for writes."""
    code, following = parse(listing)
    found = set()
    for start, reader in enumerate(code):
        if not reader.name.startswith("HGMMA") or (first := reader.register(1)) is None:
            continue
        needed = set(range(first, first + _OPERAND_REGISTERS))
        # An HGMMA marked gsb0 closes a group. A wait lets the newest so many groups run on.
        pending, seen = [(start, 0)], set()
        while pending:
            at, closed = pending.pop()
            _, name, operands = code[at]
            if name.startswith("WARPGROUP.DEPBAR") and closed > int(operands[1], 16):
                continue
            if needed.intersection(code[at].writes()):
                found.add(f"{name} at {at} overwrites the operand R{first} of the HGMMA at {start}")
            closed = min(closed + (name.startswith("HGMMA") and "gsb0" in operands), _OLDEST)
            steps = {(place, closed) for place in following[at]} - seen
            seen |= steps
            pending += steps
    return sorted(found)


def disassemble(kernel):
    import triton

    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.nvdisasm.path, "--print-code", cubin.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def products(dim):
    """Calls that between them reach every way in which an operand gets to a product."""
    from tests.gpu.ahead_of_time import BFLOAT, FLOAT, conv_pool, frozen

    scale, one, several = (4, 40), (dim, (3,), 64), (dim, (2, 3, 4), 256)
    for model, (stored, computed) in product(
        [one, several], [(FLOAT, FLOAT), (FLOAT, BFLOAT), (BFLOAT, BFLOAT)]
    ):
        conv_pool(model, stored, computed, scale, backward=False)
    conv_pool(several, BFLOAT, BFLOAT, scale, source="two tables", backward=False)
    conv_pool(several, FLOAT, FLOAT, scale, source="floats", backward=False)
    for model in (one, several):
        frozen(model, FLOAT, 1 << 30, scale)


def main():
    import triton
    from fastcnn_kernels import runtime, tiles

    from tests.gpu.absent import pretend_gpu

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("widths", nargs="*", type=int, default=WIDTHS, help="of the vectors")
    parser.add_argument("--unguarded", action="store_true")
    arguments = parser.parse_args()
    tiles.HAS_HOPPER_RACE &= not arguments.unguarded
    kernels, compile_kernel = pretend_gpu(90), runtime.Kernel._compile
    # Only products have a number of stages.
    runtime.Kernel._compile = lambda k, *call: "num_stages" in k.named and compile_kernel(k, *call)
    for dim in arguments.widths:
        kernels.clear()
        products(dim)
        for kernel in kernels:
            listing = disassemble(kernel)
            row = {"triton": triton.__version__, "width": dim, "kernel": kernel.name}
            row |= {"products": listing.count("HGMMA"), "waits": "=f,0" in kernel.asm["ttir"]}
            print(json.dumps({**row, "races": races(listing)}))


if __name__ == "__main__":
    main()
