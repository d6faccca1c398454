"""Build, test and time the GPU kernels, with no network and within a time limit.

    python -m bench.run_gpu

A step that fails or runs out of time is reported, and the next one still runs. With no GPU this
is a rehearsal on the CPU, whose timings mean nothing and are kept out of bench/results.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

ROOT = Path(__file__).parent.parent
HAS_GPU = torch.cuda.is_available()
CORES = len(os.sched_getaffinity(0))
PYTEST = [
    sys.executable,
    "-m",
    "pytest",
    "-q",
    "-rfEs",
    "--tb=short",
    "--show-capture=stdout",
    "--disable-warnings",
    "-p",
    "no:cacheprovider",
]
SUITE = ["tests/ops", "tests/gpu", "tests/modules", "tests/test_optim.py"]
SUITE += ["--continue-on-collection-errors", "--gpu-only"]
# Small inputs that reach every kernel and route, since the sanitizer slows them greatly.
SANITIZED = ["tests/gpu/test_gpu_kernels.py", "--gpu-only", "-k", "not bad_value and not 2_to_the"]
BENCHMARKS = ["bench/test_gpu.py"]
STARTED: list[subprocess.Popen] = []


class Outcome(NamedTuple):
    name: str
    status: str
    seconds: float
    output: str


def run(name: str, command: list[str], deadline: float, **variables: str) -> Outcome:
    start = time.monotonic()
    if start >= deadline:
        return Outcome(name, "out of time", 0, "")
    if shutil.which(command[0]) is None:
        return Outcome(name, f"{command[0]} is not installed", 0, "")
    paths = [ROOT, ROOT / "kernels", *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths)), **variables}
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        streams = {"stdout": log, "stderr": subprocess.STDOUT}
        process = subprocess.Popen(
            command, cwd=ROOT, env=environment, start_new_session=True, **streams
        )
        STARTED.append(process)
        try:
            status = "failed" if process.wait(deadline - start) else "passed"
        except subprocess.TimeoutExpired:
            status = "out of time"
        finally:
            stop(process)
        log.seek(0)
        return Outcome(name, status, time.monotonic() - start, log.read())


def stop(process: subprocess.Popen) -> None:
    """Interrupt first: pytest then still reports, and saves the rows that it has timed."""
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGINT)
        try:
            process.wait(8)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def interrupt(*_: object) -> None:
    """Ctrl-C does not reach the commands, each of which leads a session of its own."""
    for process in STARTED:
        stop(process)
    raise KeyboardInterrupt


def shards(name: str, arguments: list[str], count: int, **variables: str) -> list[tuple]:
    """Most of the time goes in compiling, which processes can share out."""
    variables |= {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "2"}
    command = [*PYTEST, "-p", "bench.shard", *arguments]
    return [
        (f"{name} {i + 1}/{count}", [*command, f"--shard={i}/{count}"], variables)
        for i in range(count)
    ]


def sanitized(tool: str, count: int) -> list[tuple]:
    prefix = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1", "--report-api-errors=no"]
    # PyTorch's cache would hide a stray access inside one of its large blocks.
    parts = shards(tool, SANITIZED, count, PYTORCH_NO_CUDA_MEMORY_CACHING="1")
    return [(name, [*prefix, *command], variables) for name, command, variables in parts]


def plan(rows: Path) -> dict[str, tuple[float, list[tuple]]]:
    """Each step's share of the time, and its commands, which run side by side."""
    workers = min(CORES, 12) if HAS_GPU else 1
    rehearsal = {} if HAS_GPU else {"FASTCNN_GPU_REHEARSAL": "1", "TRITON_INTERPRET": "1"}
    build = [sys.executable, "setup.py", "-q", "build_ext", "--inplace"]
    load = "from fastcnn.backends import native; exit(native.load_failure('_cuda', 'nvcc'))"
    loading = ("load the CUDA library", [sys.executable, "-c", load], {})
    # Fills the caches of Triton and Inductor, so that the timed run has little left to compile.
    warm_up = [*BENCHMARKS, "--benchmark-disable", "-k", "eager and not fallback and not frozen"]
    timing = [*PYTEST, *BENCHMARKS, f"--results={rows}", "--benchmark-quiet"]
    tools = ["memcheck", "racecheck", "synccheck"] if HAS_GPU else []
    return {
        "build": (0.3, [("build", build, {}), *shards("compile", warm_up, workers, **rehearsal)]),
        "test": (0.25, [loading, *shards("tests", SUITE, workers)]),
        "sanitize": (
            0.1,
            [part for tool in tools for part in sanitized(tool, max(workers // 4, 1))],
        ),
        "time": (0.35, [("benchmarks", timing, rehearsal)]),
    }


def report(outcomes: list[Outcome], rows: Path) -> str:
    device = torch.cuda.get_device_name() if HAS_GPU else "Rehearsal on the CPU, with no GPU"
    lines = [f"# {device}", "", "| Step | Result | Seconds | Last line |", "|---|---|---|---|"]
    for name, status, seconds, output in outcomes:
        last = output.strip().rpartition("\n")[2].strip("= ")[:120]
        lines.append(f"| {name} | {status} | {seconds:.0f} | {last} |")
    if HAS_GPU and rows.exists():
        from bench.results import table

        lines += ["", table(json.loads(rows.read_text())["rows"])]
    return "\n".join(lines) + "\n"


def main() -> int:
    folder = ROOT / ("bench/results" if HAS_GPU else "build/gpu-rehearsal")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", help=f"some of: {' '.join(plan(folder))}")
    parser.add_argument("--out", type=Path, default=folder, help="for gpu.md, gpu.json and gpu.log")
    parser.add_argument(
        "--minutes", type=float, default=7.5 if HAS_GPU else 30, help="for all the steps together"
    )
    arguments = parser.parse_args()
    out = arguments.out.resolve()
    steps = plan(out / "gpu.json")
    if unknown := set(arguments.steps) - set(steps):
        parser.error(f"there is no step {unknown.pop()!r}: choose from {', '.join(steps)}")
    queue = [step for name, step in steps.items() if name in (arguments.steps or steps)]
    out.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGINT, interrupt)

    end, outcomes = time.monotonic() + 60 * arguments.minutes, []
    for index, (share, commands) in enumerate(queue):
        # Time that a step leaves over goes to the later ones.
        now = time.monotonic()
        deadline = now + (end - now) * share / sum(later for later, _ in queue[index:])
        with ThreadPoolExecutor(max(len(commands), 1)) as pool:
            started = [pool.submit(run, n, c, deadline, **v) for n, c, v in commands]
        for outcome in (future.result() for future in started):
            print(f"{outcome.name}: {outcome.status} ({outcome.seconds:.0f} s)", flush=True)
            outcomes.append(outcome)
        (out / "gpu.log").write_text("".join(f"### {o.name}\n{o.output}\n" for o in outcomes))
        (out / "gpu.md").write_text(report(outcomes, out / "gpu.json"))
    print(f"\n{(out / 'gpu.md').read_text()}\nThe full output is in {out / 'gpu.log'}")
    return any(outcome.status != "passed" for outcome in outcomes)


if __name__ == "__main__":
    sys.exit(main())
