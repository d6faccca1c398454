"""Time each of the CPU's routes, forced, beside the one that the cost model chooses.

python -m bench.routes
"""

import timeit
from functools import partial

import torch

import fastcnn
from bench.timing import Call, rotate
from bench.workloads import REAL, WORST_CASE, encoder_batches, encoder_head
from fastcnn.backends import cpu
from fastcnn.backends.support.matrix_units import bfloat16_speedup
from tests.ops.cpu_routes import ROUTES, routes_taken

SPEEDUP = bfloat16_speedup(cpu.level)
# Far slower on whole batches, and not worth the wait.
FOR_FEW_WINDOWS = ("direct", "copied")


def milliseconds(call: Call, route: str | None) -> tuple[float, set[str]]:
    with routes_taken(route, SPEEDUP) as taken:
        calls = max(2, round(0.02 / timeit.timeit(call, number=1)))
        return 1e3 * min(timeit.repeat(call, number=calls, repeat=3)) / calls, taken


def report(name: str, call: Call, routes: list[str]) -> None:
    chosen, taken = milliseconds(call, None)
    forced = {route: milliseconds(call, route) for route in routes}
    times = {route: time for route, (time, seen) in forced.items() if route in seen}
    listed = ", ".join(f"{route} {time:.3g}" for route, time in times.items())
    regret = chosen / min(times.values())
    print(f"{name}: {chosen:.3g} ms by {sorted(taken)}, {regret:.2f} of the best ({listed})")


def compute(model: fastcnn.TextCNN, bfloat16: bool, x: torch.Tensor) -> None:
    """In bfloat16 the backward pass has routes too."""
    model.zero_grad()
    with torch.autocast("cpu", enabled=bfloat16), torch.set_grad_enabled(bfloat16):
        logits = model(x)
    if bfloat16:
        logits.sum().backward()


def main() -> None:
    cases = [(w.name, w.model(sparse=True), w.batches()[:8]) for w in (*REAL, WORST_CASE)]
    for name, model, batches in [*cases, ("BERT head", encoder_head(), encoder_batches())]:
        for size in (1, 4, len(batches[0][0])):
            texts = [x.detach()[:size] for x, _ in batches]
            routes = [route for route in ROUTES if size == 1 or route not in FOR_FEW_WINDOWS]
            routes = [route for route in routes[:-1] if SPEEDUP or "bfloat16" not in route]
            report(f"{name} x {size}", rotate(partial(compute, model, False), texts), routes)
            if SPEEDUP:
                call = rotate(partial(compute, model, True), texts)
                report("  forward + backward under autocast", call, routes)


if __name__ == "__main__":
    main()
