"""Random chains of the steps that the rules know, in any order, give PyTorch's results."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.acceleration.harness import assert_same, fused_calls, twins

pytestmark = pytest.mark.filterwarnings("ignore:fastcnn.accelerate fused nothing")

DIM = 2  # small sizes often coincide, which is where a layout is easily mistaken


def moved(pick, x):
    dims = range(x.dim())
    dim, other = pick.choice(dims), pick.choice(dims)
    ones = [at for at in dims if x.shape[at] == 1]
    steps = [
        lambda: x.transpose(dim, other),
        lambda: x.movedim(dim, other).contiguous(),
        lambda: x.unsqueeze(dim) if x.dim() < 5 else x,
        lambda: x.squeeze(ones[0]) if ones and x.dim() > 2 else x.clone(),
        lambda: x.flatten(0, 1) if x.dim() > 2 else x,
        lambda: x.reshape(x.transpose(dim, other).shape),
        lambda: x.narrow(dim, 1, x.shape[dim] - 1) if x.shape[dim] > 1 else x,
        lambda: x.narrow(dim, 0, x.shape[dim] - 1) if x.shape[dim] > 1 else x,
    ]
    return pick.choice(steps)()


class Program(nn.Module):
    """Its seed and its input's shape decide every step."""

    def __init__(self, seed):
        super().__init__()
        self.seed = seed
        self.first, self.second = nn.Embedding(9, DIM, padding_idx=0), nn.Embedding(9, DIM)
        self.weights = nn.Parameter(torch.randn(4000))

    def parameter(self, pick, *shape):
        start = pick.randrange(1000)
        return self.weights[start : start + torch.Size(shape).numel()].view(shape)

    def text(self, pick, ids):
        x, choice = self.first(ids), pick.random()
        if choice < 0.15:
            x = x + self.second(ids)
        elif choice < 0.4:
            join = pick.choice([torch.cat, torch.stack])
            x = join([x, self.second(ids)], pick.choice([1, -1]))
        if pick.random() < 0.3:
            x = F.pad(x, (0, 0, pick.randrange(3), pick.randrange(3)))
        for _ in range(pick.choice([0, 0, 1, 2])):
            x = moved(pick, x)
        return x.movedim(-1, 1) if pick.random() < 0.6 and x.dim() > 2 else x.unsqueeze(1)

    def branch(self, pick, x):
        along, rank = pick.randrange(2, x.dim()), x.dim() - 2
        padding = [pick.randrange(3) * (dim == along) for dim in range(2, x.dim())]
        kernel = [pick.choice([1, size, size]) for size in x.shape[2:]]
        kernel[along - 2] = pick.randint(1, min(3, x.shape[along]))
        filters = pick.randint(1, 3)
        weights = self.parameter(pick, filters, x.shape[1], *kernel), self.parameter(pick, filters)
        y = (F.conv1d, F.conv2d, F.conv3d)[rank - 1](x, *weights, 1, padding)
        for _ in range(pick.randrange(4)):
            hidden = torch.arange(y.shape[along]) >= pick.randrange(y.shape[along] + 1)
            hidden = hidden.view(-1, *[1] * (y.dim() - along - 1))
            scales = self.parameter(pick, y.shape[1], *[1] * (y.dim() - 2))
            step = pick.randrange(7)
            if step < 3:
                y = (F.relu, F.leaky_relu, F.elu)[step](y)
            elif step < 6:
                y = (
                    (y * scales if step == 3 else y * ~hidden)
                    if step < 5
                    else y.masked_fill(hidden, -0.5)
                )
            else:
                other = pick.randrange(y.dim())
                y, along = y.transpose(along, other), other
        if pick.random() < 0.3:
            y = moved(pick, y)
        return y.max(along % y.dim(), pick.random() < 0.5)[0]

    def forward(self, ids):
        pick = random.Random(self.seed)
        x = self.text(pick, ids)
        x = x.flatten(4) if x.dim() > 5 else x
        pooled = [self.branch(pick, x) for _ in range(pick.randint(1, 2))]
        return torch.cat([moved(pick, one[None]).reshape(-1) for one in pooled])


def test_random_programs():
    fused = 0
    for seed in range(80):
        torch.manual_seed(seed)
        model = Program(seed)
        for parameter in model.parameters():  # exact sums, so that ties are the same on both sides
            parameter.data = (parameter.data * 256).round() / 256
        plain, fast = twins(model)
        shape = torch.randint(1, 5, (2 + seed % 3 // 2,)).tolist()
        for _ in range(3):
            with fused_calls() as groups:
                assert_same(plain, fast, (torch.randint(9, shape),), tolerance=1e-9)
        fused += bool(groups)
    assert fused >= 40
