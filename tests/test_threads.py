"""The kernels' threads beside PyTorch's: short of cores, across a fork, and with many callers.

Each case has a process of its own, since threads and affinity belong to the whole process.
"""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fastcnn

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="needs Linux and two CPUs"
)

START = """
import contextlib, os, pathlib, signal, time, torch, fastcnn
signal.alarm(60)
torch.set_num_threads(2)
model, ids = fastcnn.TextCNN(2000, 64, 4).eval(), torch.randint(2000, (256, 40))
frozen = fastcnn.freeze(model)

THREADS = pathlib.Path("/proc/self/task")

def count_threads(name):
    try:
        return sum(path.read_text() == name + "\\n" for path in THREADS.glob("*/comm"))
    except OSError:  # a thread has just ended
        return count_threads(name)

def succeeds_in_a_child(check):
    if (child := os.fork()) == 0:
        signal.alarm(30)
        os._exit(not check())
    return os.waitpid(child, 0)[1] == 0
"""


def run(program):
    cpus = sorted(os.sched_getaffinity(0))[:2]
    confine = f"import os; os.sched_setaffinity(0, {cpus})"
    subprocess.run([sys.executable, "-c", confine + START + program], check=True)


def test_more_threads_than_cpus_run_on_a_pool_of_the_cpus_size():
    run("""
expected = frozen(ids)
torch.set_num_threads(16)
while not count_threads("fastcnn-helper"):
    assert torch.equal(frozen(ids), expected)
assert count_threads("fastcnn-helper") == 1
""")


def test_stalls_stop_openmp_spinning_for_a_while():
    run("""
expected, cpu = frozen(ids), min(os.sched_getaffinity(0))
while count_threads("fastcnn-no-spin") < 2:  # a second team, whose threads inherit the name
    for thread in THREADS.iterdir():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread.name), {cpu})
    assert torch.equal(frozen(ids), expected)
while count_threads("fastcnn-no-spin"):
    time.sleep(0.05)
""")


@pytest.mark.parametrize("count", [2, 3], ids=["openmp", "pool"])
def test_a_forked_child_and_its_parent_go_on_computing(count):
    run(f"""
torch.set_num_threads({count})
texts = [f"word{{i % 50}} class{{i % 2}} " * 20 for i in range(256)]

def compute():
    model.zero_grad()
    model(ids).square().sum().backward()
    torch.ones(1 << 20).exp()  # one of PyTorch's own parallel regions
    fitted = fastcnn.Classifier(epochs=1, device="cpu").fit(texts, [0, 1] * 128).fitted
    return frozen(ids), model.embedding.weight.grad, fitted.network.fc.weight

def computes_the_same():
    return all(map(torch.equal, compute(), expected))

expected = compute()
assert succeeds_in_a_child(lambda: computes_the_same() and succeeds_in_a_child(computes_the_same))
assert computes_the_same()
""")


@pytest.mark.parametrize("count", [2, 2 * (os.cpu_count() or 1)], ids=["openmp", "pool"])
def test_many_callers_get_one_callers_result(threads, count):
    threads(count)
    frozen = fastcnn.freeze(fastcnn.TextCNN(2000, 64, 4), memory_budget=1 << 20)
    batches = torch.randint(2000, (32, 64, 40)).unbind()
    with ThreadPoolExecutor(8) as callers:
        results = list(callers.map(frozen, batches))
    assert all(map(torch.equal, results, map(frozen, batches)))
