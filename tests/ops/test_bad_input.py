"""Bad arguments get an error that names the value."""

from dataclasses import replace

import pytest
import torch

import fastcnn
from fastcnn import functional
from tests.ops.harness import make_case


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("bad", [-1, 11, 2**40])
def test_id_outside_the_table(backend, bad):
    case = make_case(lengths=torch.tensor([2, 2, 2]))
    case.ids[1, 7] = bad
    with fastcnn.use_backend(backend), pytest.raises(IndexError, match=f"id {bad} .* 11 rows"):
        case.forward(functional)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_negative_length(backend):
    with fastcnn.use_backend(backend), pytest.raises(ValueError, match="-4"):
        make_case(lengths=torch.tensor([2, -4, 2])).forward(functional)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ids": torch.zeros(3, 9)}, "torch.float32"),
        ({"ids": [[1, 2]]}, "list"),
        ({"ids": torch.zeros(9, dtype=torch.long)}, r"\[9\]"),
        ({"ids": torch.zeros(3, 9, dtype=torch.long, device="meta")}, "meta"),
        ({"table": torch.zeros(11, 6, dtype=torch.long)}, "torch.int64"),
        ({"table": torch.zeros(11, 6).double()}, "torch.float64"),
        ({"table": torch.zeros(11, 7)}, r"\[5, 1, 2, 6\]"),
        ({"table": torch.zeros(2, 11, 6)}, r"\[2, 11, 6\]"),
        ({"weights": [], "biases": []}, "empty"),
        ({"weights": [torch.zeros(5, 6, 0)], "biases": [None]}, r"\[5, 6, 0\]"),
        ({"biases": [torch.zeros(5)]}, "2 weights but 1 biases"),
        ({"biases": [torch.zeros(5), torch.zeros(3)]}, r"biases\[1\] .* \[3\]"),
        ({"biases": [torch.zeros(5), torch.zeros(4).half()]}, "torch.float16"),
        ({"options": {"lengths": torch.tensor([1, 2])}}, "2 entries for a batch of 3"),
        ({"options": {"padding": -1}}, "-1"),
        ({"options": {"padding": [1, 1, 1]}}, "3 entries for 2"),
        ({"options": {"padding_idx": 11}}, "padding_idx 11"),
        ({"options": {"static_table": torch.zeros(10, 6)}}, r"\[10, 6\]"),
        ({"options": {"static_table": torch.zeros(11, 6).requires_grad_()}}, "requires_grad"),
    ],
)
def test_bad_argument(change, message):
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        replace(make_case(), **change).forward(functional)


def test_bad_lrn_arguments():
    with pytest.raises(ValueError, match=r"\[2, 3\]"):
        functional.local_response_norm(torch.ones(2, 3), 3)
    with pytest.raises(ValueError, match="not 0"):
        functional.local_response_norm(torch.ones(2, 3, 4), 0)
    with pytest.raises(TypeError, match="int64"):
        functional.local_response_norm(torch.ones(2, 3, 4).long(), 3)
    with pytest.raises(ValueError, match="pool=5"):
        functional.relu_pool_lrn(torch.ones(2, 3, 4), 5, 3)
