"""TextCNN (Kim 2014) in torch.nn layers."""

from collections.abc import Iterable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from fastcnn.arguments import checks
from fastcnn.arguments.activations import Activation, activated, check_activation, is_relu
from fastcnn.arguments.padding import per_width, sides
from fastcnn.reference.functional import best_windows, lengthen

Inputs = Tensor | Sequence[Tensor]


def conv_padding(conv: Any) -> int | str:
    """A Conv1d's or Conv2d's padding along the text."""
    return conv.padding if isinstance(conv.padding, str) else conv.padding[0]


def pool_layers(
    x: Tensor, convs: Iterable[Any], lengths: Tensor | None, activation: Activation
) -> tuple[Tensor, Tensor]:
    """Call each layer on [B, L, D], whatever its options and hooks, and pool what it returns."""
    if x.dim() > 3:
        texts, lengths, leading = checks.flat_batch(x, lengths, 2)
        features, windows = pool_layers(texts, convs, lengths, activation)
        return features.unflatten(0, leading), windows.unflatten(0, leading)
    check_activation(activation)
    pooled = []
    for conv in convs:
        if lengths is not None and conv.stride[0] != 1:
            raise ValueError(f"a length mask cannot be used with stride={conv.stride}")
        span = conv.dilation[0] * (conv.kernel_size[0] - 1) + 1
        reach = sum(sides(conv_padding(conv), span)) - span
        text = lengthen(x, max(-reach, 1))
        if isinstance(conv, nn.Conv2d):
            scores = conv(text.unsqueeze(1))
            if scores.shape[3] != 1:
                raise ValueError(
                    f"a Conv2d must span the {x.shape[2]} embedding columns once, but has "
                    f"kernel_size={conv.kernel_size} and padding={conv.padding!r}"
                )
            scores = scores.squeeze(3)
        else:
            scores = conv(text.transpose(1, 2))
        pooled.append(best_windows(scores, lengths, reach, is_relu(activation)))
    features = activated(torch.cat([p[0] for p in pooled], 1), activation)
    return features, torch.cat([p[1] for p in pooled], 1)


class TextCNN(nn.Module):
    """Embedding, one convolution per width, ReLU, max over positions, dropout, linear.

    Call it with ids [B, L], with float vectors [B, L, embed_dim], or with `(either, lengths)`.

    Args:
        vocab_size: rows of the embedding; None for a model that takes only float vectors.
        num_filters: one count, or one per width.
        sparse: give the embedding a sparse gradient.
        padding: zero vectors on both sides of the text; one count, or one per width.
        mask_padding: pool only over the text, which needs the lengths. Otherwise they are ignored.
        pretrained: vectors [vocab_size, embed_dim] to copy into the embedding.
        freeze_embedding: do not train the embedding.
        two_channel: add a frozen copy of the embedding, read by the same filters.
        activation: instead of ReLU: None, a name like "tanh", or a function that never decreases.
    """

    def __init__(
        self,
        vocab_size: int | None,
        embed_dim: int,
        num_classes: int,
        kernel_sizes: Sequence[int] = (3, 4, 5),
        num_filters: int | Sequence[int] = 100,
        dropout: float = 0.5,
        padding_idx: int | None = None,
        sparse: bool = False,
        *,
        bias: bool = True,
        padding: int | Sequence[int] = 0,
        mask_padding: bool = False,
        pretrained: Tensor | None = None,
        freeze_embedding: bool = False,
        two_channel: bool = False,
        activation: Activation = "relu",
    ) -> None:
        super().__init__()
        check_activation(activation)
        counts = [int(n) for n in per_width("num_filters", num_filters, len(kernel_sizes))]
        paddings = [int(n) for n in per_width("padding", padding, len(kernel_sizes))]
        if len(kernel_sizes) == 0 or min(*kernel_sizes, *counts, embed_dim, num_classes) < 1:
            raise ValueError(
                f"sizes must be positive: embed_dim={embed_dim}, num_classes={num_classes}, "
                f"kernel_sizes={kernel_sizes}, num_filters={num_filters}"
            )
        if pretrained is not None:
            pretrained = torch.as_tensor(pretrained).detach()
            if pretrained.shape != (vocab_size, embed_dim):
                raise ValueError(
                    f"pretrained has the shape {list(pretrained.shape)}, "
                    f"not [{vocab_size}, {embed_dim}]"
                )
            pretrained = pretrained.to(
                torch.get_default_device(), torch.get_default_dtype()
            ).clone()
        self.mask_padding = mask_padding
        self.activation: Activation = activation
        self.embedding: nn.Embedding | None = None
        self.static_embedding: nn.Embedding | None = None
        if vocab_size is not None:
            self.embedding = nn.Embedding(
                vocab_size, embed_dim, padding_idx, sparse=sparse, _weight=pretrained
            ).requires_grad_(not freeze_embedding)
            if two_channel:
                vectors = self.embedding.weight.detach().clone()
                self.static_embedding = nn.Embedding.from_pretrained(vectors)
        elif two_channel:
            raise ValueError("two_channel needs an embedding, but vocab_size is None")
        self.convs = nn.ModuleList(
            nn.Conv2d(1, count, (int(width), embed_dim), padding=(pad, 0), bias=bias)
            for width, count, pad in zip(kernel_sizes, counts, paddings, strict=True)
        )
        self.dropout = nn.Dropout(dropout)
        self.fc = nn.Linear(sum(counts), num_classes)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "activation"):  # saved whole, before there was a choice
            self.activation = "relu"

    @classmethod
    def from_config(cls, config: Any, **options: Any) -> Self:
        """Build the model of the common Chinese tutorials from their `Config` object."""
        pretrained = getattr(config, "embedding_pretrained", None)
        if pretrained is None:
            rows, dim = (
                config.n_vocab,
                config.embed if hasattr(config, "embed") else config.embed_dim,
            )
            options = {"padding_idx": rows - 1, **options}
        else:
            rows, dim = pretrained.shape
            options = {"pretrained": pretrained, **options}
        layers = (config.filter_sizes, config.num_filters, config.dropout)
        return cls(rows, dim, config.num_classes, *layers, **options)

    def forward(self, inputs: Inputs) -> Tensor:
        return self.classify(self.features(inputs))

    def classify(self, features: Tensor) -> Tensor:
        return self.fc(self.dropout(features))

    def features(self, inputs: Inputs) -> Tensor:
        """The pooled features, [B, total filters]."""
        return self.winning_windows(inputs)[0]

    def winning_windows(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """The features and the start of each one's window, or -1 where ReLU gave 0.

        Starts count from the left edge of the convolution's padding.
        """
        x, lengths = split_inputs(inputs, self.mask_padding)
        if x.is_floating_point() and (x.dim() >= 3 or self.embedding is None):
            return self._pool(x, None, None, lengths)
        if self.embedding is None:
            raise TypeError(f"a model with vocab_size=None takes float vectors, not {x.dtype}")
        return self._pool(x, self.embedding, self.static_embedding, lengths)

    def _pool(
        self,
        x: Tensor,
        embedding: nn.Embedding | None,
        static_embedding: nn.Embedding | None,
        lengths: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        return pool_layers(
            embed_layers(x, embedding, static_embedding), self.convs, lengths, self.activation
        )


def embed_layers(x: Tensor, embedding: nn.Module | None, static: nn.Module | None) -> Tensor:
    if embedding is None:
        return x
    return embedding(x) if static is None else embedding(x) + static(x)


def split_inputs(inputs: Inputs, mask_padding: bool) -> tuple[Tensor, Tensor | None]:
    """The texts, and the lengths if they are to be used."""
    x, rest = (inputs[0], inputs[1:]) if isinstance(inputs, (tuple, list)) else (inputs, ())
    if not isinstance(x, Tensor):
        raise TypeError(f"the input must be a tensor or (tensor, lengths), not {type(x).__name__}")
    if not mask_padding:
        return x, None
    if not rest:
        raise ValueError("a model with mask_padding=True is called with (ids, lengths)")
    return x, rest[0]
