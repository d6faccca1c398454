"""The fused LRN-CharFCN."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastcnn import backends, reference
from fastcnn.arguments.checks import compute_dtype, is_capturing
from fastcnn.functional import relu_pool_lrn
from fastcnn.modules.dropout import drop_out
from fastcnn.modules.layers import call_obstacle, find_obstacle, warn_unfused
from fastcnn.modules.strip import plan_strips
from fastcnn.ops.char_conv import convolve, look_up


class LRNCharFCN(reference.LRNCharFCN):
    """`fastcnn.reference.LRNCharFCN`, with its arguments and state dict, on the fused kernels."""

    # Off, every call has the shapes of a captured one, as warming up for a CUDA graph needs.
    skip_blank_tail = True

    def _logits(self, ids: Tensor) -> Tensor:
        if backends.choose(ids.device.type, self.output.weight.dtype) == backends.REFERENCE:
            return super()._logits(ids)
        if obstacle := self._obstacle():
            warn_unfused(obstacle)
            return super()._logits(ids)
        # The strips' sizes depend on the ids, which a compiled or captured graph cannot follow.
        static = torch.compiler.is_compiling() or is_capturing(ids) or not self.skip_blank_tail
        logits = self._head(self._whole(ids) if static else self._live(ids))
        return logits.to(compute_dtype(ids.device.type, self.output.weight.dtype))

    def _obstacle(self) -> str | None:
        for layer in (*self.body_layers(), *self.hidden_layers(), self.output):
            if isinstance(layer, nn.Linear):
                obstacle = call_obstacle(layer, nn.Linear)
            else:
                obstacle = find_obstacle([], [layer])
                if layer.padding != (0,):
                    obstacle = f"padding={layer.padding!r}"
            if obstacle:
                return obstacle
        return None

    def _block(self, index: int, x: Tensor) -> Tensor:
        """A convolution, ReLU, pool and LRN, from ids [N, L] or [N, L, C] to [N, L', C']."""
        conv: Any = self.convs[index]
        scores = (convolve if index else look_up)(x, conv.weight, conv.bias).transpose(1, 2)
        constants: Any = self.lrn_constants
        return relu_pool_lrn(scores, self.pools[index], *constants).transpose(1, 2)

    def _whole(self, x: Tensor) -> Tensor:
        for index in range(len(self.pools)):
            x = self._block(index, x)
        return x

    def _live(self, ids: Tensor) -> Tensor:
        """As `_whole`, computing the blank tail once."""
        length = ids.shape[1]
        live = ((ids != 0) * torch.arange(1, length + 1, device=ids.device)).amax(dim=1)
        widths = [conv.weight.shape[2] for conv in self.body_layers()]
        layers = list(zip(widths, self.pools, strict=True))
        strips, last = plan_strips(live.cpu().numpy(), length, layers)
        # One transfer, since each makes a GPU wait.
        joined = torch.from_numpy(np.concatenate([*strips, last], axis=None)).to(ids.device)
        *sources, output = joined.split([rows.size for rows in (*strips, last)])

        x = F.pad(ids.flatten(), (0, 1))
        for index, strip in enumerate(strips):
            rows = sources[index].view(strip.shape)
            x = self._block(index, F.embedding(rows, x) if index else x[rows]).flatten(0, 1)
        return F.embedding(output.view(last.shape), x)

    def _head(self, x: Tensor) -> Tensor:
        """Both heads are the same products, over each window of `head_positions`."""
        x = x.unfold(1, self.head_positions, 1).flatten(2).contiguous()
        for layer in self.hidden_layers():
            x = drop_out(F.relu(_multiply(x, layer)), self.dropout)
        return _multiply(x, self.output).max(dim=1).values


def _multiply(x: Tensor, layer: Any) -> Tensor:
    return convolve(x, layer.weight.flatten(1).unsqueeze(2), layer.bias)
