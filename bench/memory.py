"""Peak memory of forward + backward, measured in a fresh process."""

import multiprocessing
import re
import sys
from pathlib import Path

from bench.peers import ChannelsLast
from bench.timing import forward_backward
from bench.workloads import Workload


def peak_memory_note(workload: Workload) -> str:
    if sys.platform != "linux":
        return ""
    with multiprocessing.get_context("spawn").Pool(2, maxtasksperchild=1) as pool:
        ours, theirs = pool.starmap(_peak_megabytes, [(workload, False), (workload, True)], 1)
    return f"peak {ours:.0f} MB; channels-last {theirs:.0f} MB"


def _peak_megabytes(workload: Workload, peer: bool) -> float:
    """The most resident memory above that of the loaded model and batches, over three steps."""
    model, batches = workload.model(), workload.batches()
    step = forward_backward(ChannelsLast(model) if peer else model)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = _status("VmRSS")
    for batch in batches[:3]:
        step(batch)
    return _status("VmHWM") - before


def _status(field: str) -> float:
    [kilobytes] = re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    return int(kilobytes) / 1024
