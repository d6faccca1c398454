"""The host's time for a TextCNN step on the Triton backend, with the launches stubbed out.

    python -m bench.host_time

No GPU is needed or used. Kernels are compiled for an H100 and never run, and the tensors are on
the CPU and tiny, so what is left is Python and PyTorch's dispatch. That is what a GPU waits for at
everyday batch sizes.
"""

import time

import torch
import torch.nn.functional as F
from fastcnn_kernels import routes

import fastcnn
from tests.gpu.absent import pretend_gpu
from tests.gpu.routes import ALL, taking

ROUNDS, CALLS = 30, 100


class Idle(torch.autograd.Function):
    """The least that any fused op could do: allocate its result and the gradients."""

    @staticmethod
    def forward(ctx, features, *parameters):
        ctx.save_for_backward(*parameters)
        return torch.zeros_like(features)

    @staticmethod
    def backward(ctx, grad):
        return None, *map(torch.empty_like, ctx.saved_tensors)


def microseconds(step):
    """In the fastest round."""
    rounds = []
    for _ in range(ROUNDS):
        start = time.thread_time()
        for _ in range(CALLS):
            step()
        rounds.append(time.thread_time() - start)
    return 1e6 * min(rounds) / CALLS


def main():
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # no kernel writes the features, so they hold anything
    pretend_gpu(90)
    model = fastcnn.TextCNN(50, 4, 10, (2, 3, 4), 4, padding_idx=0)
    ids, labels = torch.randint(50, (2, 8)), torch.tensor([1, 2])
    features = torch.zeros(2, 12, requires_grad=True)
    parameters = [model.embedding.weight, *model.convs.parameters()]

    def step(pool):
        def run():
            model.zero_grad()
            features.grad = None
            F.cross_entropy(model.classify(pool()), labels).backward()

        return run

    times = {
        "the rest of the step alone": microseconds(step(lambda: features)),
        "with an op that does nothing": microseconds(
            step(lambda: Idle.apply(features.detach(), *parameters))
        ),
    }
    for route in ALL:
        with fastcnn.use_backend("triton"), taking(route, routes.DISTINCT):
            times[f"with fastcnn, {route}"] = microseconds(step(lambda: model.features(ids)))
    for name, value in times.items():
        print(f"{name:<30}{value:6.0f} us")


if __name__ == "__main__":
    main()
