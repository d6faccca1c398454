"""A container's CPU quota, read from control-group files that the tests write."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="needs Linux and two CPUs"
)

CSRC = Path(__file__).parents[1] / "csrc"
PROGRAM = """
#include "core/usable_cpus.cpp"
int main(int, char** arguments) { std::printf("%ld", long(fastcnn::usable_cpus(arguments[1]))); }
"""


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    path = tmp_path_factory.mktemp("quota") / "usable_cpus"
    command = ["c++", "-std=c++17", f"-I{CSRC}", "-x", "c++", "-", "-o", path]
    subprocess.run(command, input=PROGRAM, text=True, check=True)
    return path


VERSION_1 = {"cpu/a/cpu.cfs_quota_us": "100000", "cpu/a/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"cpu.max": "100000 100000"}, 1),
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "50000 100000"}, 1),
        ("5:memory:/b\n4:cpu,cpuacct:/a", VERSION_1, 1),
        ("4:cpuset:/a", VERSION_1, None),
        ("4:cpu:/a", VERSION_1 | {"cpu/a/cpu.cfs_quota_us": "-1"}, None),
    ],
)
def test_the_tightest_quota_limits_the_threads(program, tmp_path, groups, files, expected):
    paths = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": groups, **paths}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    found = int(subprocess.check_output([program, tmp_path]))
    assert found == (expected or len(os.sched_getaffinity(0)))
