"""Adam's result at the cost of the rows in use, and gradient clipping for sparse gradients."""

from fastcnn.optim.adam import Adam, AdamW
from fastcnn.optim.clip import clip_grad_norm_, clip_grad_value_

__all__ = ["Adam", "AdamW", "clip_grad_norm_", "clip_grad_value_"]
