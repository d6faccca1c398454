"""Each CPU kernel's share of this machine's measured FMA peak or copy bandwidth.

python -m bench.limits [--results FILE]
"""

import argparse
import ctypes
import json
import subprocess
import tempfile
import timeit
from collections.abc import Iterator
from pathlib import Path

import torch

import fastcnn
from bench import results
from bench.timing import Call, rotate
from bench.workloads import REAL, WORST_CASE
from fastcnn.backends import cpu
from fastcnn.backends.records import ConvInputs, LrnOptions, Wanted

# Twelve independent chains hide the latency of the widest FMA that the compiler has here.
_PEAK_SOURCE = """
#define EACH for (int i = 0; i < 12; ++i)
typedef float Vec __attribute__((vector_size(%d)));
float chains(long steps, float scale) {
  Vec sums[12], total = {};
  EACH sums[i] = total + (float)i;
  while (steps--) EACH sums[i] = sums[i] * scale + scale;
  EACH total += sums[i];
  return total[0] + total[sizeof total / 4 - 1];
}
float on_all_threads(int threads, long steps, float scale) {
  float total = 0;
  _Pragma("omp parallel num_threads(threads) reduction(+ : total)") total += chains(steps, scale);
  return total;
}
"""


def best_seconds(call: Call) -> float:
    return min(timeit.repeat(call, number=2, repeat=3)) / 2


def fma_chains() -> tuple[float, Call]:
    """FLOPs, and a call that does them."""
    lanes, threads, steps = 4 << cpu.LEVELS.index(cpu.level), torch.get_num_threads(), 1_000_000
    with tempfile.TemporaryDirectory() as folder:
        flags = "-O3 -march=native -mtune=generic -ffp-contract=fast -fopenmp -shared -fPIC"
        command = ["cc", *flags.split(), "-x", "c", "-", "-o", f"{folder}/peak.so"]
        subprocess.run(command, input=_PEAK_SOURCE % (4 * lanes), text=True, check=True)
        run = ctypes.CDLL(f"{folder}/peak.so").on_all_threads
    flops = 24 * lanes * steps * threads
    return flops, lambda: run(threads, ctypes.c_long(steps), ctypes.c_float(0.5))


def plain_copy() -> tuple[float, Call]:
    source, target = torch.ones(2, 1 << 26)
    return 2 * source.nbytes, lambda: target.copy_(source)


def kernels() -> Iterator[tuple[str, str, float, Call]]:
    """Name, the limit that binds it, the FLOPs or bytes that its algorithm needs, and a call."""
    for workload in (REAL[0], WORST_CASE):
        model, ids = workload.model().requires_grad_(False), workload.batches()[0][0]
        table, weights = model.embedding.weight, [conv.weight for conv in model.convs]
        inputs = ConvInputs(ids, table, None, weights, [0] * 6)
        per_row = 2 * sum(w.numel() for w in weights)
        forward = (inputs, [], None, torch.float32, True)
        name = "Projection" if workload is REAL[0] else "Screening in tiles"
        flops = per_row * len(ids.unique())
        yield (
            f"{name} + pool, {workload.name}",
            "FMA",
            flops,
            lambda a=forward: cpu.conv_pool_forward(*a),
        )
        if workload is REAL[0]:
            features, windows = cpu.conv_pool_forward(*forward)
            backward = (inputs, features + 1, windows, Wanted("sparse", -1, (True,) * 3, True))
            flops = 2 * per_row * len(ids) * (windows >= 0).float().mean().item()
            yield (
                "Backward, titles-char",
                "FMA",
                flops,
                lambda a=backward: cpu.conv_pool_backward(*a),
            )

    model, texts = REAL[1].model(), [ids for ids, _ in REAL[1].batches()]
    moved = 4 * 2304 * sum(len(ids.unique()) for ids in texts) / len(texts)
    yield "Frozen pool, articles-word", "copy", moved, rotate(fastcnn.freeze(model, 1 << 30), texts)

    x, grad, constants = *torch.randn(2, 128, 256, 336), (9, 1e-3, 0.75, 1.0)
    alone = LrnOptions(False, 0, *constants)
    yield "LRN forward", "copy", 2 * x.nbytes, lambda: cpu.lrn_forward(x, alone)
    yield (
        "LRN backward",
        "copy",
        3 * x.nbytes,
        lambda: cpu.lrn_backward(grad, x, alone),
    )
    scores, pooled = torch.randn(128, 336, 256), torch.randn(128, 112, 256)
    block = (scores, LrnOptions(True, 3, *constants))
    yield "ReLU + pool + LRN forward", "copy", 4 * pooled.nbytes, lambda: cpu.lrn_forward(*block)
    yield (
        "ReLU + pool + LRN backward",
        "copy",
        7 * pooled.nbytes,
        lambda: cpu.lrn_backward(pooled, *block),
    )

    strip, weight = torch.randn(16, 270, 256), torch.randn(256, 256, 7)
    sparse = torch.randn(16, 264, 256) * (torch.rand(16, 264, 256) < 0.2)
    flops = 2 * 16 * 264 * weight.numel()
    yield (
        "Character convolution",
        "FMA",
        flops,
        lambda: cpu.call("char_conv_forward", strip, weight, None, torch.float32),
    )
    for side in ("input", "weight"):
        call = (f"char_conv_{side}_gradient", sparse, strip, weight, torch.float32)
        yield f"Its {side} gradient, 80% zeros", "FMA", 0.2 * flops, lambda a=call: cpu.call(*a)
    ids, table = torch.randint(70, (64, 1014)), torch.randn(7, 70, 256)
    moved = 4 * 64 * 1008 * 256
    yield "Character lookup", "copy", moved, lambda: cpu.call("char_lookup_forward", ids, table)


def table(measured: dict) -> str:
    lines = ["| Kernel | Rate | Limit | Share |", "|---|---|---|---|"]
    for name, limit, rate in measured["kernels"]:
        unit, peak = "GFLOP/s" if limit == "FMA" else "GB/s", measured["limits"][limit]
        lines.append(
            f"| {name} | {rate / 1e9:.0f} {unit} | {limit}, {peak / 1e9:.0f} | {rate / peak:.0%} |"
        )
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=results.FOLDER / "latest-limits.json")
    path = parser.parse_args().results
    limits, rows = {"FMA": fma_chains(), "copy": plain_copy()}, list(kernels())
    jobs = [*limits.values(), *(row[2:] for row in rows)]
    # In rounds, so that a shared machine's good moments reach the limits and the kernels alike.
    rounds = [[work / best_seconds(call) for work, call in jobs] for _ in range(12)]
    best = map(max, zip(*rounds, strict=True))
    measured = {
        "machine": results.machine(),
        "limits": {name: next(best) for name in limits},
        "kernels": [(name, limit, next(best)) for name, limit, _, _ in rows],
    }
    path.write_text(json.dumps(measured, indent=1) + "\n")
    print(table(measured))


if __name__ == "__main__":
    main()
