"""Runs the fused ops and the reference on the same inputs, and compares them."""

from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import torch

import fastcnn


@contextmanager
def poisoned_outputs():
    """Deterministic mode fills every fresh tensor with NaN, so an unwritten output shows."""
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before)


def small_integers(*shape):
    """Float32 sums of these are exact, and ties are common."""
    return torch.randint(-2, 3, shape).float()


@dataclass
class Case:
    ids: torch.Tensor | None
    table: torch.Tensor
    weights: list
    biases: list
    grad: torch.Tensor
    options: dict = field(default_factory=dict)

    def to(self, device, dtype=None):
        def move(value):
            if isinstance(value, list):
                return [move(item) for item in value]
            if isinstance(value, dict):
                return {key: move(item) for key, item in value.items()}
            if not isinstance(value, torch.Tensor):
                return value
            return value.detach().to(device, dtype if value.is_floating_point() else None)

        return replace(self, **move(vars(self)))

    def in_tf32(self):
        """With the operands rounded as tensor cores round them."""
        table, grad, *weights = map(round_to_tf32, (self.table, self.grad, *self.weights))
        return replace(self, table=table, grad=grad, weights=weights)

    def forward(self, ops):
        if self.ids is None:
            return ops.conv_pool(self.table, self.weights, self.biases, **self.options)
        return ops.embed_conv_pool(self.ids, self.table, self.weights, self.biases, **self.options)

    def run(self, ops, device="cpu", dtype=None):
        """The features and every gradient by name, dense, in float64 on the CPU."""
        case = self.to(device, dtype)
        leaves = {"table": case.table}
        leaves |= {f"weights[{i}]": w for i, w in enumerate(case.weights)}
        leaves |= {f"biases[{i}]": b for i, b in enumerate(case.biases) if b is not None}
        for leaf in leaves.values():
            leaf.requires_grad_()
        features = case.forward(ops)
        grads = torch.autograd.grad(features, list(leaves.values()), case.grad.to(features.dtype))
        results = {"features": features.detach(), **dict(zip(leaves, grads, strict=True))}
        return {name: value.cpu().double().to_dense() for name, value in results.items()}


def make_case(
    batch=3,
    length=9,
    rows=11,
    dim=6,
    widths=(2, 3),
    filters=(5, 4),
    *,
    conv1d=False,
    bias=True,
    floats=False,
    draw=small_integers,
    **options,
):
    shapes = [
        (count, dim, width) if conv1d else (count, 1, width, dim)
        for width, count in zip(widths, filters, strict=True)
    ]
    return Case(
        None if floats else torch.randint(rows, (batch, length)),
        draw(batch, length, dim) if floats else draw(rows, dim),
        [draw(*shape) for shape in shapes],
        [draw(count) if bias else None for count in filters],
        draw(batch, sum(filters)),
        options,
    )


def round_to_tf32(x):
    return ((x.view(torch.int32) + 0x1000) & -0x2000).view(torch.float32)


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def assert_exact(case, target):
    """For small-integer cases: bit for bit, on the default route and on the deterministic one."""
    expected = case.run(fastcnn.reference, dtype=torch.float64)
    assert_identical(case.run(fastcnn.functional, target.device), expected)
    with poisoned_outputs():
        assert_identical(case.run(fastcnn.functional, target.device), expected)


def assert_as_accurate(ours, theirs, truth):
    """Our root-mean-square error against float64 is at most twice PyTorch's own."""
    for name, exact in truth.items():
        our_error, their_error = ((result[name] - exact).norm() for result in (ours, theirs))
        assert our_error <= 2 * their_error, f"{name}: {our_error:.3g} against {their_error:.3g}"
