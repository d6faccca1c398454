"""Checks of newly compiled GPU kernels against PyTorch's operators on the CPU.

Each takes a function that runs the kernels, and the arguments of the user's call. It makes a small
batch that needs the same compiled code, out of -1, 0 and 1. Every sum is then exact in any
precision, and ties are common. It draws from a generator of its own.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from fastcnn.backends import plain
from fastcnn.backends.adam import RowMarks, StepConstants
from fastcnn.backends.interface import Network

BATCH, LENGTH, TOKENS = 19, 37, 211  # several tiles of each, and a partial one
_EXACT_UP_TO = 256  # the whole numbers that bfloat16 holds
_SLACK = 0.01  # a wrong sum is off by at least 1
_plain: Any = plain  # for calls with unpacked arguments, which mypy cannot count


class WrongResult(RuntimeError):
    """A kernel disagrees with the reference."""


class CannotCheck(RuntimeError):
    """A check has to wait for the GPU, which would end the capture of a CUDA graph."""


class _Sample:
    """Draws tensors on the CPU, and places them like the user's."""

    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)

    def integers(self, low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high + 1, shape, generator=self._generator, device="cpu")

    def values(self, *shape: int) -> Tensor:
        return self.integers(-1, 1, *shape).double()

    def thinned(self, rows: int, columns: int) -> Tensor:
        """With so few non-zeros in a row that no sum over them needs rounding."""
        row, column = (torch.arange(count, device="cpu") for count in (rows, columns))
        kept = (row[:, None] + column) % -(-columns // _EXACT_UP_TO) == 0
        return self.values(rows, columns) * kept

    def ids(self) -> Tensor:
        """Some texts end in a run of id 0, which is the padding."""
        ids = self.integers(1, TOKENS - 1, BATCH, LENGTH)
        ids[::3, LENGTH // 3 :] = 0
        return ids

    def lengths(self) -> Tensor:
        return self.integers(0, LENGTH, BATCH)

    def model(
        self, ids: Tensor | None, table: Tensor, static: Tensor | None, weights: Sequence[Tensor]
    ) -> list[Any]:
        """The ids, the table or float input, the second table and the weights."""
        shape = (BATCH, LENGTH, table.shape[2]) if ids is None else (TOKENS, table.shape[1])
        tables = [None if real is None else self.values(*shape) for real in (table, static)]
        filters = [self.values(*weight.shape) for weight in weights]
        return [None if ids is None else self.ids(), *tables, filters]


def _placed(sample: Any, real: Any) -> Any:
    """A copy with the real tensor's device, dtype and alignment. Lists are placed one by one."""
    if not isinstance(sample, Tensor):
        return sample and [_placed(*pair) for pair in zip(sample, real, strict=True)]
    offset = real.data_ptr() % 16 // real.itemsize
    return real.new_empty(offset + sample.numel())[offset:].view(sample.shape).copy_(sample)


def _is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


@contextmanager
def _checking(tensor: Tensor) -> Iterator[_Sample]:
    if _is_capturing(tensor):
        raise CannotCheck(
            "a kernel's first use cannot be captured in a CUDA graph; run the step once beforehand"
        )
    with torch.no_grad(), _allowed_to_wait(tensor):
        yield _Sample()


def _compare(
    what: str, actual: Sequence[Tensor], expected: Sequence[Tensor], relative: float = 0
) -> None:
    for index, (ours, right) in enumerate(zip(actual, expected, strict=True)):
        ours = ours.cpu()
        right = right.to(ours.dtype).double()
        slack = relative * float(right.nan_to_num(0, 0, 0).abs().max()) if relative else _SLACK
        if wrong := int((~ours.double().isclose(right, rtol=0, atol=slack)).sum()):
            raise WrongResult(
                f"{what} differs from PyTorch's on a test input, in {wrong:,} of the "
                f"{right.numel():,} values of result {index + 1}"
            )


@contextmanager
def _allowed_to_wait(tensor: Tensor) -> Iterator[None]:
    """A user who forbids waits for the GPU is looking for them in each step, not just the first."""
    if not (tensor.is_cuda and (mode := torch.cuda.get_sync_debug_mode())):
        yield
        return
    torch.cuda.set_sync_debug_mode(0)
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(mode)


def forward(
    run: Callable[..., Sequence[Tensor]],
    ids: Tensor | None,
    table: Tensor,
    static_table: Tensor | None,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
    lengths: Tensor | None,
    padding: Sequence[int],
) -> None:
    with _checking(table) as sample:
        inputs = sample.model(ids, table, static_table, weights)
        inputs.append([sample.values(*bias.shape) for bias in biases])
        inputs.append(None if lengths is None else sample.lengths())
        actual = run(*_placed(inputs, [ids, table, static_table, weights, biases, lengths]))
        expected = _plain.conv_pool_forward(*inputs, padding, torch.float64)
        _compare("its TextCNN forward pass", actual, expected)


def backward(
    run: Callable[..., list[Tensor]],
    grad: Tensor,
    windows: Tensor,
    ids: Tensor | None,
    table: Tensor,
    static_table: Tensor | None,
    weights: Sequence[Tensor],
    padding: Sequence[int],
    wanted: tuple[str, Sequence[bool], bool],
) -> None:
    with _checking(table) as sample:
        model = sample.model(ids, table, static_table, weights)
        _, winners = _plain.conv_pool_forward(*model, [], None, padding, torch.float64)
        inputs = [sample.thinned(*winners.shape), winners, *model]
        padding_idx = -1 if ids is None else 0
        real = [grad, windows, ids, table, static_table, weights]
        actual = run(*_placed(inputs, real), padding_idx)
        expected = _plain.conv_pool_backward(*inputs, padding, padding_idx, *wanted)
        _compare("its TextCNN backward pass", actual, expected)


def lrn(
    run: Callable[..., Tensor],
    grad: Tensor | None,
    x: Tensor,
    channels_last: bool,
    pool: int,
    size: int,
    beta: float,
) -> None:
    with _checking(x) as sample:
        length = max(LENGTH, 2 * pool) + pool // 2
        shape = (2, length, x.shape[2]) if channels_last else (2, x.shape[1], length)
        # At the usual alpha, a kernel that did nothing would pass. Only beta 0.75 has its own code.
        constants = (0.3 * size, 0.75 if beta == 0.75 else 0.6, 1.0)
        source = sample.integers(-4, 4, *shape).double()
        output_shape = (2, length // max(pool, 1), shape[2]) if channels_last else shape
        inputs = [None if grad is None else sample.values(*output_shape), source]
        actual = run(*_placed(inputs, [grad, x]), *constants)
        expected = plain.lrn(inputs[0], source, channels_last, pool, size, *constants)
        _compare("its LRN", [actual], [expected], max(2 * torch.finfo(x.dtype).eps, 1e-4))


def frozen(
    tabulate: Callable[[Network, Tensor], Callable[[Tensor, Tensor | None], Tensor]],
    like: Tensor,
    shapes: Sequence[torch.Size],
    padding: Sequence[int],
    whole: bool,
    masked: bool,
) -> None:
    """`tabulate` takes a network and the tokens to store. `like` is float32, on the device."""
    with _checking(like) as sample:
        table = sample.thinned(TOKENS, shapes[0][3 if len(shapes[0]) == 4 else 1])
        weights = [sample.values(*shape) for shape in shapes]
        biases = [sample.values(shape[0]) for shape in shapes]
        head = [sample.values(BATCH, sum(map(len, biases))), sample.values(BATCH)]
        network = Network(table, weights, biases, list(padding), *head)
        ids, lengths = sample.ids(), sample.lengths() if masked else None
        chosen = torch.arange(0, TOKENS, 1 if whole else 3, device=like.device)
        serve = tabulate(network.to(like.device, like.dtype), chosen)
        actual = serve(ids.to(like.device), None if lengths is None else lengths.to(like.device))
        _compare("its frozen model", [actual], [network.logits(plain, ids, lengths)])


def adam(run: Callable[..., None], tables: Sequence[Tensor]) -> None:
    """Two steps, so that some rows move without a gradient. `tables` are weights and moments."""
    with _checking(tables[0]) as sample:
        device, shape = tables[0].device, (BATCH, tables[0].shape[1])
        expected = [sample.values(*shape).abs().float() + offset for offset in (1, 0, 1)]
        actual = _placed(expected, tables)
        marks = [RowMarks.create(BATCH, place, 0) for place in (device, torch.device("cpu"))]
        for count in (1.0, 2.0):
            step = StepConstants(0.5, 0.25, 1e-8, 0.5, 1.0, count, -count, -count / 4, count, -99.0)
            rows, values = sample.integers(0, BATCH - 1, BATCH), sample.values(*shape).float()
            run(*actual, rows.to(device), values.to(device), marks[0], step)
            plain.adam_rows(expected[0], expected[1], expected[2], rows, values, marks[1], step)
        _compare("its Adam step", actual, expected, 1e-4)
