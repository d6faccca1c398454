"""Where a run happens: its device, its threads, and the processes that share it."""

import os
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastcnn.networks.device import choose_device
from fastcnn.packages import require
from fastcnn.runtime.model import worker_count

_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # NVIDIA's, AMD's, and WSL's


def _surely_has_no_gpu() -> bool:
    """Asking torch means importing it, which takes longer than training on a small file."""
    is_plain_linux = sys.platform == "linux" and not sys.modules.get("torch")
    return is_plain_linux and not any(map(os.path.exists, _GPU_DRIVERS))


@dataclass(frozen=True)
class Machine:
    """Each of the `processes` holds all the data, and takes its share of each batch."""

    device: str = "cpu"
    workers: int = 1
    rank: int = 0
    processes: int = 1

    @classmethod
    def choose(cls, device: str | None, workers: int | None, distributed: bool) -> "Machine":
        """If `distributed`, this joins the processes that torchrun started."""
        if not distributed and (device == "cpu" or (device is None and _surely_has_no_gpu())):
            return cls("cpu", worker_count(workers))
        torch = require("torch", "distributed training" if distributed else "training on a GPU")
        chosen, group = choose_device(device), torch.distributed
        if not distributed:
            return cls(str(chosen), worker_count(workers))
        if not group.is_initialized():
            if chosen.type == "cuda":
                torch.cuda.set_device(chosen)
            group.init_process_group("nccl" if chosen.type == "cuda" else "gloo")
        return cls(str(chosen), worker_count(workers), group.get_rank(), group.get_world_size())

    def share(self, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        return rows[self.rank :: self.processes]

    def sum(self, values: ArrayLike) -> NDArray[np.float64]:
        """Over the processes."""
        values = np.asarray(values, np.float64)
        if self.processes == 1:
            return values
        import torch

        total = torch.tensor(values, device=self.device)
        torch.distributed.all_reduce(total)
        return total.numpy(force=True)

    def from_first(self, value: Any) -> Any:
        """The first process's `value`."""
        values = [value]
        if self.processes > 1:
            import torch

            torch.distributed.broadcast_object_list(values)
        return values[0]
