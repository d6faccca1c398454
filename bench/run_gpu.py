"""Build, test and time the GPU kernels, with no network and within a time limit.

    python -m bench.run_gpu

A step that fails or runs out of time is reported, and the next one still runs. With no GPU this
is a rehearsal on the CPU, whose timings mean nothing and are kept out of bench/results.
"""

import argparse
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch

ROOT = Path(__file__).parent.parent
HAS_GPU = torch.cuda.is_available()
WORKERS = min(len(os.sched_getaffinity(0)), 12) if HAS_GPU else 1
SHARES = {"build": 0.25, "test": 0.25, "sanitize": 0.15, "time": 0.35}  # of the time
PYTEST = [sys.executable, "-m", "pytest", "-q", "-rfEs", "--tb=short", "--show-capture=stdout"]
PYTEST += ["--disable-warnings", "-p", "no:cacheprovider", "-p", "bench.shard"]
SUITE = ["tests/ops", "tests/gpu", "tests/modules", "tests/acceleration", "tests/test_optim.py"]
SUITE += ["--continue-on-collection-errors", "--gpu-only"]
# Small inputs that reach every kernel and route, since the sanitizer slows them greatly.
SANITIZED = [
    "tests/gpu/test_gpu_kernels.py",
    "tests/gpu/test_gpu_routes.py::test_small_integers_are_exact",
    "tests/test_optim.py::test_any_shape",
]
SANITIZED += ["--gpu-only", "-k", "not bad_value and not 2_to_the"]
BENCHMARKS = "bench/test_gpu.py"
INTERRUPTED = threading.Event()


class Job(NamedTuple):
    name: str
    command: list[str]
    variables: dict[str, str]
    claims: Path | None = None  # for pytest; see shard.py


class Outcome(NamedTuple):
    name: str
    status: str
    seconds: float
    output: str


def run(job: Job, deadline: float) -> Outcome:
    """If pytest ends early, as when a kernel crashes, another takes the tests that remain."""
    start, statuses, output = time.monotonic(), [], ""
    if shutil.which(job.command[0]) is None:
        return Outcome(job.name, f"{job.command[0]} is not installed", 0, "")
    while True:
        claimed = count_claims(job)
        code, text = run_once(job, deadline)
        statuses.append({0: "passed", None: "out of time"}.get(code, "failed"))
        output += text
        if code in (0, 1, None) or count_claims(job) == claimed:
            status = ", then ".join(dict.fromkeys(statuses)).removesuffix(", then passed")
            return Outcome(job.name, status, time.monotonic() - start, output)


def count_claims(job: Job) -> int:
    return len(os.listdir(job.claims)) if job.claims else 0


def run_once(job: Job, deadline: float) -> tuple[int | None, str]:
    """The exit code, or None if time ran out, and the output."""
    paths = [ROOT, ROOT / "kernels", *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths)), **job.variables}
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        streams = {"stdout": log, "stderr": subprocess.STDOUT}
        process = subprocess.Popen(
            job.command, cwd=ROOT, env=environment, start_new_session=True, **streams
        )
        while (code := process.poll()) is None and time.monotonic() < deadline:
            if INTERRUPTED.wait(0.1):
                break
        stop(process)
        log.seek(0)
        return code, log.read()


def stop(process: subprocess.Popen) -> None:
    """Interrupt first: pytest then still reports, and saves the rows that it has timed."""
    with suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(process.pid, signal.SIGINT)
        process.wait(15)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)  # leftover compilers would disturb the timings
    process.wait()


def pytest_jobs(
    name: str, command: list[str], count: int, scratch: Path, **variables: str
) -> list[Job]:
    """Most of the time goes in compiling, which processes can share out."""
    claims = Path(tempfile.mkdtemp(dir=scratch))
    command = [*command, f"--claims={claims}"]
    if count == 1:
        return [Job(name, command, variables, claims)]
    variables |= {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "2"}
    return [Job(f"{name} {i + 1}/{count}", command, variables, claims) for i in range(count)]


def jobs_of(step: str, steps: Collection[str], rows: Path, scratch: Path) -> list[Job]:
    """The jobs of one of the chosen steps, which run side by side."""
    rehearsal = {} if HAS_GPU else {"FASTCNN_GPU_REHEARSAL": "1", "TRITON_INTERPRET": "1"}
    if step == "build":
        jobs = [Job("build", [sys.executable, "setup.py", "-q", "build_ext", "--inplace"], {})]
        if "time" in steps:  # fill the caches of Triton and Inductor meanwhile
            compiling = "eager and not fallback and not frozen"
            command = [*PYTEST, BENCHMARKS, "--benchmark-disable", "-k", compiling]
            jobs += pytest_jobs("compile", command, WORKERS, scratch, **rehearsal)
        return jobs
    if step == "test":
        load = "import fastcnn.backends.cuda as c; exit(c.load_failure('_cuda', 'nvcc'))"
        loading = Job("load the CUDA library", [sys.executable, "-c", load], {})
        return [loading, *pytest_jobs("tests", [*PYTEST, *SUITE], WORKERS, scratch)]
    if step == "sanitize":
        jobs = []
        for tool in ["memcheck", "racecheck", "synccheck"] if HAS_GPU else []:
            options = [f"--tool={tool}", "--error-exitcode=1", "--report-api-errors=no"]
            command = ["compute-sanitizer", *options, *PYTEST, *SANITIZED]
            # PyTorch's cache would hide a stray access inside one of its large blocks.
            uncached = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
            jobs += pytest_jobs(tool, command, max(WORKERS // 3, 1), scratch, **uncached)
        return jobs
    command = [*PYTEST, BENCHMARKS, f"--results={rows}", "--benchmark-quiet"]
    return pytest_jobs("benchmarks", command, 1, scratch, **rehearsal)


def report(outcomes: list[Outcome], rows: Path) -> str:
    device = torch.cuda.get_device_name() if HAS_GPU else "Rehearsal on the CPU, with no GPU"
    lines = [f"# {device}", "", "| Step | Result | Seconds | Last line |", "|---|---|---|---|"]
    for name, status, seconds, output in outcomes:
        last = output.strip().rpartition("\n")[2].strip("= ")[:120]
        lines.append(f"| {name} | {status} | {seconds:.0f} | {last} |")
    if HAS_GPU and rows.exists():
        from bench.results import table

        lines += ["", table(json.loads(rows.read_text())["rows"])]
    outputs = "\n".join(outcome.output for outcome in outcomes)
    if failures := sorted(set(re.findall(r"^(?:FAILED|ERROR) .*", outputs, re.MULTILINE))):
        lines += ["", f"{len(failures)} failed, among them:", ""]
        lines += [f"    {failure[:160]}" for failure in failures[:15]]
    return "\n".join(lines) + "\n"


def main() -> int:
    folder = ROOT / ("bench/results" if HAS_GPU else "build/gpu-rehearsal")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", help=f"some of: {' '.join(SHARES)}")
    parser.add_argument("--out", type=Path, default=folder, help="for gpu.md, gpu.json and gpu.log")
    parser.add_argument(
        "--minutes", type=float, default=9 if HAS_GPU else 30, help="for all the steps together"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.steps) - set(SHARES):
        parser.error(f"there is no step {unknown.pop()!r}: choose from {', '.join(SHARES)}")
    steps = [step for step in SHARES if step in (arguments.steps or SHARES)]
    out = arguments.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    # Signals do not reach the jobs, each of which leads a session of its own.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: INTERRUPTED.set())

    end, outcomes = time.monotonic() + 60 * arguments.minutes, []
    for index, step in enumerate(steps):
        # Time that a step leaves over goes to the later ones.
        now = time.monotonic()
        deadline = now + (end - now) * SHARES[step] / sum(map(SHARES.get, steps[index:]))
        with tempfile.TemporaryDirectory() as scratch:
            jobs = jobs_of(step, steps, out / "gpu.json", Path(scratch))
            with ThreadPoolExecutor(max(len(jobs), 1)) as pool:
                outcomes += pool.map(run, jobs, [deadline] * len(jobs))
        print(f"{step}: {time.monotonic() - now:.0f} s", flush=True)
        (out / "gpu.log").write_text("".join(f"### {o.name}\n{o.output}\n" for o in outcomes))
        (out / "gpu.md").write_text(report(outcomes, out / "gpu.json"))
        if INTERRUPTED.is_set():
            break
    print(f"\n{(out / 'gpu.md').read_text()}\nThe full output is in {out / 'gpu.log'}")
    return INTERRUPTED.is_set() or any(outcome.status != "passed" for outcome in outcomes)


if __name__ == "__main__":
    sys.exit(main())
