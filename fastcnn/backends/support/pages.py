"""Table-sized CPU tensors on huge pages of their own: page faults cost more than the kernels."""

import mmap
import weakref
from collections import deque
from contextlib import suppress

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20
# From this size glibc's malloc always maps fresh pages. Recycling smaller gradients gained nothing.
_SMALLEST_RECYCLED = 32 << 20

_spares: "weakref.WeakKeyDictionary[object, deque[mmap.mmap]]" = weakref.WeakKeyDictionary()


def _can_map(like: Tensor, smallest: int) -> bool:
    return like.is_cpu and like.nbytes >= smallest and hasattr(mmap, "MADV_HUGEPAGE")


def lazy_zeros(like: Tensor) -> Tensor:
    """Zeros that cost only the huge pages written to: the system clears those as they fault."""
    if not _can_map(like, 8 * _HUGE_PAGE):  # malloc often has a smaller block at hand
        return torch.zeros_like(like)
    return _tensor(_view(_map(like), like), like)


def recycled(like: Tensor) -> Tensor | None:
    """An uninitialised tensor for the gradient of `like`, or None where recycling does not pay.

    Once that is freed, its memory waits for the next call, for as long as `like` lives.
    """
    if not _can_map(like, _SMALLEST_RECYCLED):
        return None
    spare = _spares.setdefault(like.untyped_storage(), deque(maxlen=1))
    try:
        memory = spare.pop()
    except IndexError:
        memory = _map(like)
    if len(memory) < like.nbytes:
        memory = _map(like)
    view = _view(memory, like)
    # Only the storage holds `view`. At exit it may still be in use.
    weakref.finalize(view, spare.append, memory).atexit = False
    return _tensor(view, like)


def _map(like: Tensor) -> mmap.mmap:
    memory = mmap.mmap(-1, like.nbytes + -like.nbytes % _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):  # a kernel built without huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def _view(memory: mmap.mmap, like: Tensor) -> memoryview:
    return memoryview(memory)[: like.nbytes]


def _tensor(view: memoryview, like: Tensor) -> Tensor:
    return torch.frombuffer(view, dtype=like.dtype).view(like.shape).detach()
