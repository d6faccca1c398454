"""Checks and times the fused TextCNN beside the same network in PyTorch layers, on one device."""

import copy
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import fastcnn
from fastcnn import backends
from fastcnn.text.tokenizer import Tokenizer
from fastcnn.text.vocabulary import Corpus
from fastcnn.training.presets import PRESETS
from fastcnn.training.recipe import Recipe

Call = Callable[[Tensor], object]
_ROUNDS = 5
_GPU_REPEATS = 20  # calls between two waits, so that the host and the GPU overlap as in real use
# Errors above this share of the largest value are faults. TF32 keeps three decimal digits.
_TOLERANCE = {"cpu": 1e-4, "cuda": 1e-2}


def _milliseconds(calls: Sequence[Call], batches: Sequence[Tensor]) -> list[float]:
    """Each call's median time. They take turns, and the first batch only warms them up."""
    device = batches[0].device
    repeats = _GPU_REPEATS if device.type == "cuda" else 1
    times: list[list[float]] = [[] for _ in calls]
    for ids in batches:
        for call, measured in zip(calls, times, strict=True):
            start = time.perf_counter()
            for _ in range(repeats):
                call(ids)
            if device.type == "cuda":
                torch.cuda.synchronize(device)
            measured.append((time.perf_counter() - start) / repeats)
    return [1e3 * statistics.median(measured[1:]) for measured in times]


def _backward(model: Any, ids: Tensor) -> None:
    model.zero_grad()
    nn.functional.cross_entropy(model(ids), ids[:, 0] % model.fc.out_features).backward()


def _largest_error(ours: Sequence[Any], theirs: Sequence[Any]) -> float:
    """As a share of each tensor's largest value."""
    errors = [(a - b).abs().max() / b.abs().max() for a, b in zip(ours, theirs, strict=True)]
    return float(torch.stack(errors).max())


def _gradient_error(plain: Any, fused: Any, ids: Tensor) -> float:
    """On copies that hold small whole numbers, against the layers on the CPU.

    With other weights, rounding decides between nearly equal windows, and either answer is right.
    """
    gradients = []
    for model in (copy.deepcopy(plain).cpu(), copy.deepcopy(fused)):
        generator = torch.Generator().manual_seed(0)
        for parameter in model.parameters():
            parameter.data.copy_(torch.randint(-1, 2, parameter.shape, generator=generator))
        model.zero_grad()
        model.eval()(ids.to(model.fc.weight.device)).sum().backward()
        gradients.append([parameter.grad.cpu() for parameter in model.parameters()])
    return _largest_error(gradients[1], gradients[0])


def compare(sizes: tuple[Any, ...], batches: Sequence[Tensor], device: torch.device) -> bool:
    """Print the times and the differences of networks of these sizes. Return whether they agree."""
    batches = [ids.to(device) for ids in batches]
    plain, fused = fastcnn.reference.TextCNN(*sizes).to(device), fastcnn.TextCNN(*sizes).to(device)
    fused.load_state_dict(plain.state_dict())
    steps = [partial(_backward, model) for model in (plain, fused)]
    timings = {"forward + backward": _milliseconds(steps, batches)}
    with torch.no_grad():
        calls: list[Any] = [plain.eval(), fused.eval(), fastcnn.freeze(fused)]
        slow, *fast = _milliseconds(calls, batches)
        expected, *actual = (call(batches[0]) for call in calls)
    timings |= {"inference": [slow, fast[0]], "inference, frozen": [slow, fast[1]]}
    print(f"{'PyTorch layers':>36}{'fastcnn':>12}")
    for name, (theirs, ours) in timings.items():
        print(f"  {name:<22}{theirs:9.2f} ms{ours:9.2f} ms{theirs / ours:8.1f}x")

    errors = _largest_error(actual, [expected] * 2), _gradient_error(plain, fused, batches[0])
    agree = all(error <= _TOLERANCE[device.type] for error in errors)
    print(
        f"The results {'agree' if agree else 'DO NOT AGREE'}: logits differ by at most "
        f"{errors[0]:.1e} of the largest, and gradients by {errors[1]:.1e}."
    )
    return agree


def usable_devices() -> dict[str, torch.device]:
    """By name, those on which the backend chosen for this process can run."""
    devices = {f"{torch.get_num_threads()} CPU threads": torch.device("cpu")}
    if torch.cuda.is_available():
        devices[torch.cuda.get_device_name()] = torch.device("cuda")
    usable = {name: device for name, device in devices.items() if backends.takes(device.type)}
    return usable or devices  # with none, the first call says why


def compare_on_texts(texts: list[str], classes: int, devices: dict[str, torch.device]) -> None:
    recipe = Recipe(**PRESETS["thucnews"])
    corpus = Corpus.read(Tokenizer("english"), texts, recipe.max_length, 1)
    random = np.random.default_rng(0)
    rows = [random.permutation(len(texts))[: recipe.batch_size] for _ in range(_ROUNDS + 1)]
    lengths = (recipe.max_length, recipe.max_length)
    batches = [torch.from_numpy(corpus.texts.take(some).padded(*lengths)).long() for some in rows]
    sizes = (len(corpus.tokens), recipe.embed_dim, classes, recipe.kernel_sizes, recipe.num_filters)
    for name, device in devices.items():
        print(
            f"\nThe thucnews network on {recipe.batch_size} x {recipe.max_length} tokens of the "
            f"sample, {name}:",
            flush=True,
        )
        if not compare(sizes, batches, device):
            raise ValueError(
                f"the kernels' results are wrong on this {device.type} device. Set "
                "FASTCNN_BACKEND=reference, and please report this with the output of fastcnn info"
            )
