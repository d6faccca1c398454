"""A round trip through `torch.save`."""

import io

import torch


def through_a_file(value, *, weights_only):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=weights_only)
