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

from fastcnn.arguments.checks import is_capturing
from fastcnn.backends import plain
from fastcnn.backends.interface import network_logits
from fastcnn.backends.records import ConvInputs, Gradients, LrnOptions, Network, Wanted
from fastcnn.backends.support.adam import AdamTables, RowHistory, StepConstants

BATCH, LENGTH, TOKENS = 19, 37, 211  # several tiles of each, and a partial one
_EXACT_UP_TO = 256  # the whole numbers that bfloat16 holds
_SLACK = 0.01  # a wrong sum is off by at least 1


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

    def thinned(self, rows: int, columns: int, summed: int = 1) -> Tensor:
        """With so few non-zeros in a row that no sum over `summed` rows needs rounding."""
        row, column = (torch.arange(count, device="cpu") for count in (rows, columns))
        kept = (row[:, None] + column) % -(-columns * summed // _EXACT_UP_TO) == 0
        return self.values(rows, columns) * kept

    def ids(self, tokens: int = TOKENS) -> Tensor:
        """Some texts end in a run of id 0, which is the padding."""
        ids = self.integers(1, tokens - 1, BATCH, LENGTH)
        ids[::3, LENGTH // 3 :] = 0
        return ids

    def lengths(self) -> Tensor:
        return self.integers(0, LENGTH, BATCH)

    def inputs(self, real: ConvInputs, tokens: int = TOKENS) -> ConvInputs:
        dim = real.table.shape[-1]
        shape = (BATCH, LENGTH, dim) if real.ids is None else (tokens, dim)
        rows = shape[0] * LENGTH if real.ids is None else tokens
        return ConvInputs(
            table=self.thinned(rows, dim, 2).view(shape),
            static_table=None if real.static_table is None else self.thinned(rows, dim, 2),
            weights=[self.values(*weight.shape) for weight in real.weights],
            ids=None if real.ids is None else self.ids(tokens),
            padding=real.padding,
        )


def _placed(sample: Any, real: Any) -> Any:
    """A copy with the real tensors' devices, dtypes and alignments, however they are nested."""
    if isinstance(sample, Tensor):
        offset = real.data_ptr() % 16 // real.itemsize
        return real.new_empty(offset + sample.numel())[offset:].view(sample.shape).copy_(sample)
    if not isinstance(sample, (list, tuple)):
        return sample
    parts = [_placed(*pair) for pair in zip(sample, real, strict=True)]
    return type(sample)(*parts) if isinstance(sample, (ConvInputs, AdamTables)) else parts


@contextmanager
def _checking(tensor: Tensor) -> Iterator[_Sample]:
    if is_capturing(tensor):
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
    run: Callable[[ConvInputs, Sequence[Tensor], Tensor | None], Sequence[Tensor]],
    inputs: ConvInputs,
    biases: Sequence[Tensor],
    lengths: Tensor | None,
    relu: bool,
) -> None:
    # Kernels may work in one way on a batch of few tokens, and in another on one of many.
    counts = [TOKENS] if inputs.ids is None else [BATCH, 4 * BATCH * LENGTH]
    with _checking(inputs.table) as sample:
        for tokens in counts:
            drawn = (
                sample.inputs(inputs, tokens),
                [sample.values(*bias.shape) for bias in biases],
                None if lengths is None else sample.lengths(),
            )
            actual = run(*_placed(drawn, (inputs, biases, lengths)))
            expected = plain.conv_pool_forward(*drawn, torch.float64, relu)
            _compare("its TextCNN forward pass", actual, expected)


def backward(
    run: Callable[[ConvInputs, Tensor, Tensor, Wanted], Gradients],
    inputs: ConvInputs,
    grad: Tensor,
    windows: Tensor,
    wanted: Wanted,
) -> None:
    with _checking(grad) as sample:
        model = sample.inputs(inputs)
        _, winners = plain.conv_pool_forward(model, [], None, torch.float64, True)
        wanted = wanted._replace(padding_idx=-1 if inputs.ids is None else 0)
        flowing = sample.thinned(*winners.shape)
        actual = run(
            _placed(model, inputs), _placed(flowing, grad), _placed(winners, windows), wanted
        )
        expected = plain.conv_pool_backward(model, flowing, winners, wanted)
        _compare("its TextCNN backward pass", _computed(actual), _computed(expected))


def _computed(grads: Gradients) -> list[Tensor]:
    parts = (grads.rows, grads.table, *grads.weights, grads.biases)
    return [part for part in parts if part is not None]


def lrn(
    run: Callable[[Tensor | None, Tensor, LrnOptions], Tensor],
    grad: Tensor | None,
    x: Tensor,
    options: LrnOptions,
) -> None:
    channels_last, pool, size, _, beta, _ = options
    with _checking(x) as sample:
        length = max(LENGTH, 2 * pool) + pool // 2
        shape = (2, length, x.shape[2]) if channels_last else (2, x.shape[1], length)
        # At the usual alpha, a kernel that did nothing would pass. Only beta 0.75 has its own code.
        options = options._replace(alpha=0.3 * size, beta=0.75 if beta == 0.75 else 0.6, k=1.0)
        source = sample.integers(-4, 4, *shape).double()
        output_shape = (2, length // max(pool, 1), shape[2]) if channels_last else shape
        flowing = None if grad is None else sample.values(*output_shape)
        actual = run(_placed(flowing, grad), _placed(source, x), options)
        expected = plain.lrn(flowing, source, options)
        _compare("its LRN", [actual], [expected], max(2 * torch.finfo(x.dtype).eps, 1e-4))


def frozen(
    tabulate: Callable[[Network, Tensor], Callable[[Tensor, Tensor | None], Tensor]],
    like: Tensor,
    shapes: Sequence[torch.Size],
    padding: Sequence[int],
    whole: bool,
    masked: bool,
    relu: bool,
    classifies: bool,
) -> None:
    """`tabulate` takes a network and the tokens to store. `like` is float32, on the device."""
    with _checking(like) as sample:
        table = sample.thinned(TOKENS, shapes[0][3 if len(shapes[0]) == 4 else 1])
        weights = [sample.values(*shape) for shape in shapes]
        biases = [sample.values(shape[0]) for shape in shapes]
        classes = BATCH if classifies else 0
        head = (sample.values(classes, sum(map(len, biases))), sample.values(classes))
        network = Network(table, weights, biases, list(padding), *head, relu)
        ids, lengths = sample.ids(), sample.lengths() if masked else None
        chosen = torch.arange(0, TOKENS, 1 if whole else 3, device=like.device)
        serve = tabulate(network.to(like.device, like.dtype), chosen)
        actual = serve(ids.to(like.device), None if lengths is None else lengths.to(like.device))
        _compare("its frozen model", [actual], [network_logits(plain, network, ids, lengths)])


def adam(run: Callable[..., None], tables: AdamTables) -> None:
    """Two steps, so that some rows move without a gradient."""
    with _checking(tables.weights) as sample:
        device, shape = tables.weights.device, (BATCH, tables.weights.shape[1])
        expected = AdamTables(*(sample.values(*shape).abs().float() + i for i in (1, 0, 1)))
        actual = _placed(expected, tables)
        history = [RowHistory.create(BATCH, place, 0) for place in (device, torch.device("cpu"))]
        for count in (1.0, 2.0):
            step = StepConstants(0.5, 0.25, 1e-8, 0.5, 1.0, count, -count, -count / 4, count, -99.0)
            rows, values = sample.integers(0, BATCH - 1, BATCH), sample.values(*shape).float()
            run(actual, rows.to(device), values.to(device), history[0], step)
            plain.adam_rows(expected, rows, values, history[1], step)
        _compare("its Adam step", actual, expected, 1e-4)
