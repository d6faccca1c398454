"""A pytest plugin that shares the GPU's tests among processes, and ends one that has lost the GPU.

After a stray access or a failed capture every later call to CUDA fails, so one bad kernel would
otherwise hide the results of all the tests behind it.
"""

import re
from pathlib import Path

import pytest
import torch


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--claims", type=Path, help="a folder in which to mark each test as taken")
    parser.addoption("--gpu-only", action="store_true", help="leave out the other backends")


def _needs_gpu_backend(item: pytest.Item) -> bool:
    on_backend = re.search(r"[\[-](triton|cuda)[\]-]", item.name)
    return bool(on_backend) or item.path.name in ("test_gpu_device.py", "test_safety_net.py")


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if config.getoption("--gpu-only"):
        items[:] = filter(_needs_gpu_backend, items)


def pytest_runtestloop(session: pytest.Session) -> bool:
    for index, item in enumerate(session.items):
        try:
            (session.config.getoption("--claims") / str(index)).touch(exist_ok=False)
        except FileExistsError:
            continue
        item.config.hook.pytest_runtest_protocol(item=item, nextitem=None)
        try:
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
        except RuntimeError as error:
            raise session.Interrupted(f"{item.nodeid} left the GPU unusable: {error}") from None
    return True
