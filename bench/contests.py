"""Random shapes for the sweep, and on each the calls of fastcnn and of its eager peers."""

import math
import random
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

import fastcnn
from bench import peers
from bench.timing import Call, forward_backward, rotate, stepper
from bench.workloads import HAS_MATRIX_UNITS, zipf_ids
from fastcnn import functional, reference

Point = dict[str, Any]
Contest = tuple[str, Call, dict[str, Call]]

# Shapes are drawn again until PyTorch's forward pass and tables fit these.
MOST_MULTIPLICATIONS, MOST_ELEMENTS = 1.5e9, 4e7
STEPS = 100  # about as long as a row keeps moving after its last gradient


def spread(draw: random.Random, low: int, high: int) -> int:
    return round(math.exp(draw.uniform(math.log(low), math.log(high))))


def draw_textcnn(draw: random.Random) -> Point:
    vectors = draw.random() < 0.2
    while True:
        widths = sorted(draw.sample(range(1, 10), draw.randint(1, 4)))
        point: Point = {
            "batch": spread(draw, 1, 4096),
            "length": spread(draw, 1, 512 if vectors else 10_000),
            "dim": draw.choice([312, 768, 1024]) if vectors else spread(draw, 8, 1024),
            "filters": spread(draw, 1, 1024),
            "vocab": None if vectors else spread(draw, 70, 2_000_000),
        }
        positions = point["batch"] * point["length"]
        work = positions * point["dim"] * point["filters"] * sum(widths)
        largest = max(
            positions * point["filters"], max(positions, point["vocab"] or 0) * point["dim"]
        )
        if (
            point["length"] >= widths[-1]
            and work < MOST_MULTIPLICATIONS
            and largest < MOST_ELEMENTS
        ):
            break
    return point | {
        "widths": widths,
        "pad": draw.choice(["left", "right", "none"]),
        "mask": draw.random() < 0.25,
        "table": "tuned" if vectors else draw.choice(["tuned"] * 4 + ["frozen", "two channels"]),
    }


def textcnn_inputs(point: Point, dtype: torch.dtype, seed: int, count: int) -> Iterator[Any]:
    batch, length = shape = point["batch"], point["length"]
    if point["vocab"]:
        texts = (
            zipf_ids(np.random.default_rng(seed), point["vocab"] - 1, (count * batch, length)) + 1
        )
    else:
        texts = torch.randn(count * batch, length, point["dim"]).to(dtype)
    for x in texts.split(batch):
        lengths = torch.randint(length if point["pad"] == "none" else 1, length + 1, (batch,))
        padding = torch.arange(length).expand(shape) >= lengths[:, None]
        if point["vocab"]:  # an encoder's vectors differ even where its input is padding
            x = x.masked_fill(padding.flip(1) if point["pad"] == "left" else padding, 0)
        else:
            x = x.clone().requires_grad_()
        yield (x, lengths) if point["mask"] else x


def textcnn_contests(point: Point, dtype: torch.dtype, seed: int) -> Iterator[Contest]:
    model = fastcnn.TextCNN(
        *(point["vocab"], point["dim"], 10, point["widths"], point["filters"]),
        padding_idx=0,
        mask_padding=point["mask"],
        freeze_embedding=point["table"] == "frozen",
        two_channel=point["table"] == "two channels",
    ).to(dtype)
    forms = {"Conv1d": peers.Conv1d(model), "channels-last": peers.ChannelsLast(model)}
    inputs = list(textcnn_inputs(point, dtype, seed, 3))
    yield from model_contests("TextCNN", model, forms, inputs, point["batch"])
    if seed % 2:
        own = OwnLayers(model.train())
        forms = {name: form.train() for name, form in forms.items()}
        yield from model_contests("fused_features", own, forms, inputs, point["batch"])
    if point["vocab"]:
        others = {name: rotate(form, inputs) for name, form in forms.items()}
        with torch.no_grad():
            yield "frozen TextCNN", rotate(fastcnn.freeze(model, 64 << 20), inputs), others
    if point["vocab"] and seed % 2 == 0 and point["batch"] * point["length"] < 100_000:
        batches = labelled(list(textcnn_inputs(point, dtype, seed, STEPS)), point["batch"])
        yield step_contest(model, forms, batches)


class OwnLayers(torch.nn.Module):
    """A user's module with Conv1d layers, and a model's weights."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.embedding, self.static_embedding = model.embedding, model.static_embedding
        self.head = torch.nn.Sequential(model.dropout, model.fc)
        self.convs = torch.nn.ModuleList()
        for conv in model.convs:
            self.convs.append(torch.nn.Conv1d(conv.kernel_size[1], 1, conv.kernel_size[0]))
            self.convs[-1].weight.data = conv.weight.data[:, 0].mT.contiguous()
            self.convs[-1].bias = conv.bias

    def forward(self, inputs: Any) -> Any:
        x, lengths = inputs if isinstance(inputs, tuple) else (inputs, None)
        options = {"lengths": lengths, "static_embedding": self.static_embedding}
        return self.head(fastcnn.fused_features(x, self.embedding, self.convs, **options))


def step_contest(model: Any, forms: dict[str, Any], batches: list[Any]) -> Contest:
    model.embedding.sparse = True
    ours = rotate(stepper(model.train(), fastcnn.optim.Adam(model.parameters())), batches)
    for _ in batches:  # its cost grows with the rows that are still moving; a dense Adam's does not
        ours()
    others = {
        name: rotate(
            stepper(form.train(), torch.optim.Adam(form.parameters(), fused=True)), batches
        )
        for name, form in forms.items()
    }
    return "TextCNN whole step", ours, others


def labelled(inputs: list[Any], batch: int) -> list[Any]:
    return [(x, torch.randint(4, (batch,))) for x in inputs]


def model_contests(
    name: str, model: Any, forms: dict[str, Any], inputs: list[Any], batch: int
) -> Iterator[Contest]:
    batches = labelled(inputs, batch)
    steps = {key: rotate(forward_backward(form), batches) for key, form in forms.items()}
    yield f"{name} forward + backward", rotate(forward_backward(model), batches), steps
    with torch.no_grad():
        others = {key: rotate(form.eval(), inputs) for key, form in forms.items()}
        yield f"{name} eval()", rotate(model.eval(), inputs), others


def draw_lrn(draw: random.Random) -> Point:
    while True:
        shape = [spread(draw, 1, 512), spread(draw, 3, 1024), spread(draw, 1, 10_000)]
        if math.prod(shape) < 3e6:
            options = {"size": draw.randint(1, 11), "beta": draw.choice([0.75, 0.75, 0.5, 0.9])}
            return {"shape": shape, "channels_last": draw.random() < 0.5, **options}


def lrn_contests(point: Point, dtype: torch.dtype, seed: int) -> Iterator[Contest]:
    x = torch.randn(point["shape"]).to(dtype)
    x = (x.mT.contiguous().mT if point["channels_last"] else x).requires_grad_()
    ours, plain = (
        m.LocalResponseNorm(point["size"], beta=point["beta"]) for m in (fastcnn, torch.nn)
    )

    def both_ways(layer: Any) -> Call:
        upstream = torch.randn_like(layer(x))
        return lambda: torch.autograd.grad(layer(x), x, upstream)

    yield "LRN forward + backward", both_ways(ours), {"eager": both_ways(plain)}
    with torch.no_grad():
        yield "LRN forward", lambda: ours(x), {"eager": lambda: plain(x)}
    options = {"pool": min(3, x.shape[2]), "size": point["size"], "beta": point["beta"]}
    fused, unfused = (partial(m.relu_pool_lrn, **options) for m in (functional, reference))
    yield "relu_pool_lrn forward + backward", both_ways(fused), {"eager": both_ways(unfused)}


def draw_charfcn(draw: random.Random) -> Point:
    return {"batch": spread(draw, 1, 6), "characters": spread(draw, 10, 2000)}


def charfcn_contests(point: Point, dtype: torch.dtype, seed: int) -> Iterator[Contest]:
    model, plain = (m.LRNCharFCN(4).to(dtype) for m in (fastcnn, fastcnn.reference))
    ids = torch.randint(70, (point["batch"], point["characters"]))
    yield from model_contests("LRN-CharFCN", model, {"eager": plain}, [ids], point["batch"])


FAMILIES = (
    [(draw_textcnn, textcnn_contests)] * 16
    + [(draw_lrn, lrn_contests)] * 3
    + [(draw_charfcn, charfcn_contests)]
)


def draw_contests(seed: int, threads: int) -> tuple[Point, Iterator[Contest]]:
    """A point with its type and number of threads, and the contests on it."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    draw_point, contests = draw.choice(FAMILIES)
    point = draw_point(draw)
    # In a type that the processor is slow at, PyTorch can take minutes for a large point.
    small = point.get("batch", 1) * point.get("length", 1) < 500 and draw_point is not draw_charfcn
    others = ["bfloat16"] * (small or HAS_MATRIX_UNITS) + ["float64", "float16"] * small
    dtype = draw.choice(["float32"] * 6 + others)
    setting = {"seed": seed, "dtype": dtype, "threads": draw.choice([1, threads, threads])}
    return setting | point, contests(point, getattr(torch, dtype), seed)
