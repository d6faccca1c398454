"""CUDA graphs, for the tests and the benchmarks."""

import torch


def capture(step):
    """Run `step` once to warm it up, then record it. Returns the graph and the recorded result."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        result = step()
    return graph, result
