"""Sharing slow Python work on texts among forked processes."""

import multiprocessing
import sys
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from itertools import chain

_job: list = []  # filled in each worker process: the function and the texts


def _map_part(part: slice) -> list[str]:
    function, texts = _job
    return list(map(function, texts[part]))


def map_in_forks(function: Callable[[str], str], texts: Sequence[str], workers: int) -> list[str]:
    """`function` of each text. Where forking is not safe, this process does it all."""
    if sys.platform != "linux" or multiprocessing.current_process().daemon:
        return list(map(function, texts))
    step = -(-len(texts) // (workers * 8))
    context = multiprocessing.get_context("fork")
    with (
        warnings.catch_warnings(),
        ProcessPoolExecutor(workers, context, _job.extend, ((function, texts),)) as pool,
    ):
        # The workers run plain Python and touch none of torch's threads.
        warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
        parts = [slice(start, start + step) for start in range(0, len(texts), step)]
        return list(chain.from_iterable(pool.map(_map_part, parts)))
