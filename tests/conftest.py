"""Fixtures that run one test on every backend and instruction set."""

import os
from dataclasses import dataclass

import pytest
import torch

import fastcnn
from fastcnn import backends
from fastcnn.backends import cpu
from tests.gpu import emulation

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported


@dataclass(frozen=True)
class Target:
    backend: str
    device: str
    level: str = ""
    tf32: bool = False  # on, as it is for users; off, float32 is as precise as on the CPU

    def __str__(self):
        return self.level or self.backend + "-tf32" * self.tf32


CPU_TARGETS = [Target("cpu", "cpu", name) for name in cpu.LEVELS[: cpu.LEVELS.index(cpu.level) + 1]]
# With no GPU, Triton is interpreted and the CUDA kernels are compiled for the host.
GPU = "cuda" if HAS_GPU else "cpu"
GPU_TARGETS = [Target(name, GPU) for name in backends.GPU_BACKENDS]
TF32_TARGETS = [Target(name, GPU, tf32=True) for name in backends.GPU_BACKENDS]
TARGETS = [*CPU_TARGETS, *GPU_TARGETS, *TF32_TARGETS, Target("plain", GPU)]


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def threads():
    """Sets PyTorch's number of threads until the test ends."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def small_tables_by_rows(monkeypatch):
    monkeypatch.setattr(fastcnn.optim.rows, "SMALLEST_TABLE", 1)


def _run_on(target, monkeypatch):
    if target.level:
        monkeypatch.setattr(cpu, "level", target.level)
    else:
        emulation.prepare(target.backend, target.device, monkeypatch, target.tf32)
    monkeypatch.setattr(backends, "_NAMES", (*backends._NAMES, "plain"))
    with fastcnn.use_backend(target.backend):
        yield target


@pytest.fixture(params=TARGETS, ids=str)
def target(request, monkeypatch):
    yield from _run_on(request.param, monkeypatch)


@pytest.fixture(params=CPU_TARGETS, ids=str)
def cpu_target(request, monkeypatch):
    yield from _run_on(request.param, monkeypatch)


@pytest.fixture(params=GPU_TARGETS, ids=str)
def gpu_target(request, monkeypatch):
    yield from _run_on(request.param, monkeypatch)


@pytest.fixture(params=TF32_TARGETS[:1], ids=str)
def triton_target(request, monkeypatch):
    yield from _run_on(request.param, monkeypatch)
