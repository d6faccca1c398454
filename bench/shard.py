"""A pytest plugin that picks the GPU's tests and shares them among processes, without xdist."""

import re

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--shard", default="0/1", help="run part i of n, as i/n")
    parser.addoption("--gpu-only", action="store_true", help="leave out the other backends")


def _needs_gpu_backend(item: pytest.Item) -> bool:
    on_backend = re.search(r"[\[-](triton|cuda)[\]-]", item.name)
    return bool(on_backend) or item.path.name == "test_gpu_device.py"


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if config.getoption("--gpu-only"):
        items[:] = filter(_needs_gpu_backend, items)
    index, count = map(int, config.getoption("--shard").split("/"))

    items[:] = items[index::count]
