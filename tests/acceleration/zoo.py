"""TextCNNs and character CNNs in the styles that people write them, none of which knows of fastcnn.

Each takes `Sizes`, and ids [batch, length] in which 0 pads the end of a text, unless its `inputs`
says otherwise. `calls` is how many calls of the fused op a forward pass should take.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import weight_norm


@dataclass(frozen=True)
class Sizes:
    tokens: int = 23
    dim: int = 6
    widths: tuple[int, ...] = (2, 3, 4)
    filters: int = 5
    classes: int = 3
    length: int = 12  # for the models that fix it


ZOO = {}


class Base(nn.Module):
    calls = 1
    fixed_length = False
    fuses_in_training = True

    def __init_subclass__(cls, registry=ZOO):
        if registry is not None:
            registry[cls.__name__] = cls

    def __init__(self, s):
        super().__init__()
        self.s = s
        self.embedding = nn.Embedding(s.tokens, s.dim, padding_idx=0)
        self.dropout = nn.Dropout(0.5)
        self.fc = nn.Linear(s.filters * len(s.widths), s.classes)
        self.convs = nn.ModuleList(map(self.layer, s.widths))

    def layer(self, k):
        return nn.Conv1d(self.s.dim, self.s.filters, k)

    def inputs(self, ids):
        return (ids,)

    def embed(self, ids):
        return self.embedding(ids).transpose(1, 2)

    def pool(self, scores):
        return F.relu(scores).max(dim=2)[0]

    def classify(self, pooled):
        return self.fc(self.dropout(torch.cat(pooled, 1)))

    def forward(self, ids):
        x = self.embed(ids)
        return self.classify([self.pool(conv(x)) for conv in self.convs])


class Tutorial(Base):
    """Conv2d, ReLU and max_pool1d in a helper method, on a pair of ids and lengths."""

    def layer(self, k):
        return nn.Conv2d(1, self.s.filters, (k, self.s.dim))

    def inputs(self, ids):
        return ((ids, (ids != 0).sum(1)),)

    def branch(self, x, conv):
        x = F.relu(conv(x)).squeeze(3)
        return F.max_pool1d(x, x.size(2)).squeeze(2)

    def forward(self, batch):
        x = self.embedding(batch[0]).unsqueeze(1)
        return self.classify([self.branch(x, conv) for conv in self.convs])


class TimeFirst(Base):
    """Ids [length, batch], with every convolution before any pooling."""

    def inputs(self, ids):
        return (ids.t().contiguous(),)

    def forward(self, ids):
        x = self.embedding(ids).permute(1, 2, 0)
        maps = [torch.relu(conv(x)) for conv in self.convs]
        pooled = [F.max_pool1d(m, kernel_size=m.shape[-1]).view(len(m), -1) for m in maps]
        return self.classify(pooled)


class Blocks(Base):
    """Sequential blocks with an in-place ReLU and a MaxPool1d of fixed size."""

    fixed_length = True

    def layer(self, k):
        pool = nn.MaxPool1d(self.s.length - k + 1)
        return nn.Sequential(super().layer(k), nn.ReLU(inplace=True), pool)

    def forward(self, ids):
        x = self.embedding(ids).permute(0, 2, 1).contiguous()
        joined = torch.cat([block(x) for block in self.convs], dim=1)
        return self.fc(F.dropout(joined.view(-1, joined.size(1)), 0.3, self.training))


class FromTensorFlow(Base):
    """Bare parameters, a separate bias, MaxPool2d, and channels moved last."""

    def layer(self, k):
        weight = torch.randn(self.s.filters, 1, k, self.s.dim) / math.sqrt(k * self.s.dim)
        return nn.ParameterList([weight, torch.full((self.s.filters,), 0.1)])

    def forward(self, ids):
        x = F.embedding(ids, self.embedding.weight)[:, None]
        pooled = []
        for weight, bias in self.convs:
            h = (F.conv2d(input=x, weight=weight) + bias.view(1, -1, 1, 1)).relu()
            pooled.append(nn.MaxPool2d((h.shape[2], 1))(h).permute(0, 2, 3, 1))
        return self.fc(torch.cat(pooled, 3).reshape(len(ids), -1))


class ByName(Base):
    """A ModuleDict, tanh and AdaptiveMaxPool1d, transposing anew for each width."""

    def __init__(self, s):
        super().__init__(s)
        self.convs = nn.ModuleDict({f"width_{k}": self.layer(k) for k in s.widths})
        self.squash, self.maximum = nn.Tanh(), nn.AdaptiveMaxPool1d(1)

    def forward(self, ids):
        x = self.embedding(ids)
        pooled = [self.maximum(self.squash(conv(x.mT))) for conv in self.convs.values()]
        return self.classify([one.flatten(1) for one in pooled])


class OneSequential(nn.Sequential):
    """The whole network as a list of layers."""

    calls, fixed_length, fuses_in_training = 1, False, True
    inputs = Base.inputs

    class Swap(nn.Module):
        def forward(self, x):
            return x.swapaxes(1, 2)

    def __init__(self, s):
        count = s.filters * len(s.widths)
        super().__init__(
            *(nn.Embedding(s.tokens, s.dim), self.Swap(), nn.Conv1d(s.dim, count, 3, padding=1)),
            *(
                nn.LeakyReLU(0.2),
                nn.AdaptiveMaxPool1d(1),
                nn.Flatten(),
                nn.Linear(count, s.classes),
            ),
        )


ZOO["OneSequential"] = OneSequential


class Amax(Base):
    """amax, which shares the gradient among tied windows."""

    def pool(self, scores):
        return torch.sigmoid(scores).amax(-1)


class TopOne(Base):
    """topk with k=1, and ELU."""

    def pool(self, scores):
        return F.elu(scores).topk(1, dim=2).values.squeeze(2)


class ActivationLast(Base):
    """GELU after the max, and wide padding."""

    def layer(self, k):
        return nn.Conv1d(self.s.dim, self.s.filters, k, padding=k - 1, bias=False)

    def pool(self, scores):
        values, _ = torch.max(scores, dim=-1)
        return F.gelu(values)


class Flattened(Base):
    """One long row for a text, crossed by a Conv1d whose stride is the embedding's size."""

    def layer(self, k):
        return nn.Conv1d(1, self.s.filters, k * self.s.dim, stride=self.s.dim)

    def embed(self, ids):
        return self.embedding(ids).view(-1, 1, ids.size(1) * self.s.dim)


class Sideways(Base):
    """Conv2d over [batch, dim, 1, length], and AdaptiveMaxPool2d."""

    def layer(self, k):
        return nn.Conv2d(self.s.dim, self.s.filters, (1, k))

    def embed(self, ids):
        return self.embedding(ids).transpose(1, 2).unsqueeze(2)

    def pool(self, scores):
        return F.adaptive_max_pool2d(F.softplus(scores), 1)[:, :, 0, 0]


class PadsShortTexts(Base):
    """An `if` on the length, and zero vectors before each width's text."""

    def forward(self, ids):
        x = self.embed(ids)
        if x.size(2) < 8:
            x = F.pad(x, (0, 8 - x.size(2)))
        pairs = zip(self.s.widths, self.convs, strict=True)
        return self.classify([self.pool(conv(F.pad(x, (k - 1, 0)))) for k, conv in pairs])


class SameLength(Base):
    """Maps trimmed to one length and joined, then pooled together."""

    def layer(self, k):
        return weight_norm(nn.Conv1d(self.s.dim, self.s.filters, k, padding=k - 1))

    def forward(self, ids):
        x = self.embed(ids)
        maps = torch.cat([conv(x)[:, :, : ids.size(1)] for conv in self.convs], 1)
        return self.classify([self.pool(maps)])


class TwoChannels(Base):
    """Kim's static and tuned embeddings, stacked as two channels."""

    def __init__(self, s):
        super().__init__(s)
        self.static = nn.Embedding.from_pretrained(torch.randn(s.tokens, s.dim))

    def layer(self, k):
        return nn.Conv2d(2, self.s.filters, (k, self.s.dim), padding=(k - 1, 0))

    def embed(self, ids):
        return torch.stack([self.embedding(ids), self.static(ids)], dim=1)

    def pool(self, scores):
        return super().pool(scores.squeeze(3))


class TwoTables(Base):
    """A tuned and a constant embedding, end to end."""

    def __init__(self, s):
        super().__init__(s)
        self.constant = nn.Embedding(s.tokens, s.dim // 3)

    def layer(self, k):
        return nn.Conv1d(self.s.dim + self.s.dim // 3, self.s.filters, k)

    def embed(self, ids):
        with torch.no_grad():
            constant = self.constant(ids)
        return torch.cat((self.embedding(ids), constant), dim=2).permute(0, 2, 1)


class SummedTables(TwoChannels):
    """The two channels added, and read by the same filters."""

    def layer(self, k):
        return nn.Conv2d(1, self.s.filters, (k, self.s.dim))

    def embed(self, ids):
        return (self.static(ids) + self.embedding(ids)).unsqueeze(1)


class EmbeddingDropout(Base):
    """Dropout between the lookup and the convolutions."""

    def embed(self, ids):
        return self.dropout(self.embedding(ids)).transpose(1, 2)


class Positions(Base):
    """Scaled word vectors plus position vectors, as in relation extraction."""

    def __init__(self, s):
        super().__init__(s)
        self.position = nn.Embedding(512, s.dim)

    def embed(self, ids):
        places = torch.arange(ids.size(1), device=ids.device)
        return (self.embedding(ids) * 0.5 + self.position(places)).transpose(1, 2)


class NormalisedBlocks(Base):
    """BatchNorm after each convolution, some of whose scales are negative."""

    fuses_in_training = False

    def layer(self, k):
        norm = nn.BatchNorm1d(self.s.filters)
        for values in (norm.weight, norm.bias, norm.running_mean):
            nn.init.normal_(values)
        return nn.Sequential(super().layer(k), norm, nn.PReLU(self.s.filters))

    def pool(self, scores):
        return scores.max(2).values


class FilledMask(Base):
    """Windows on padding are filled with -1e4, in place, before tanh."""

    def layer(self, k):
        return nn.Conv1d(self.s.dim, self.s.filters, k, padding="same")

    def forward(self, ids):
        x, padding = self.embed(ids), ids.eq(0).unsqueeze(1)
        maps = [conv(x).masked_fill_(padding, -1e4).tanh() for conv in self.convs]
        return self.classify([one.max(-1)[0].clamp(min=0) for one in maps])


class MultipliedMask(Base):
    """ReLU, then a product with the mask of whole windows."""

    def forward(self, ids):
        x, real = self.embed(ids), (ids != 0).unsqueeze(1)
        pairs = zip(self.s.widths, self.convs, strict=True)
        maps = [F.relu(conv(x)) * real[..., k - 1 :].to(x.dtype) for k, conv in pairs]
        return self.classify([F.max_pool1d(one, one.size(2)).squeeze(2) for one in maps])


class EncoderHead(Base):
    """A head on an encoder's floats, which adds the lowest float to windows past a text's end."""

    def inputs(self, ids):
        floats = torch.randn(*ids.shape, self.s.dim, dtype=self.fc.weight.dtype)
        return floats.to(ids.device).requires_grad_(), ids != 0

    def forward(self, hidden, mask):
        x, lengths = (hidden * mask.unsqueeze(-1)).transpose(1, 2), mask.sum(1, keepdim=True)
        pooled = []
        for conv in self.convs:
            maps = F.relu(conv(x))
            past = torch.arange(maps.size(2), device=maps.device) > lengths - conv.kernel_size[0]
            lowest = torch.finfo(maps.dtype).min
            pooled.append((maps + past.unsqueeze(1).to(maps.dtype) * lowest).max(dim=2)[0])

        features = torch.cat(pooled, 1)
        features[features == lowest] = 0
        return self.classify([features])


class AfterLstm(Base):
    """Convolutions on an LSTM's states, masked with `where`."""

    def __init__(self, s):
        super().__init__(s)
        self.lstm = nn.LSTM(s.dim, s.dim // 2, batch_first=True, bidirectional=True)

    def forward(self, ids):
        states = self.lstm(self.embedding(ids))[0].transpose(1, 2)
        maps = [conv(states) for conv in self.convs]
        maps = [torch.where(ids[:, None, -m.size(2) :] != 0, m, -torch.inf) for m in maps]
        return self.classify([one.max(2)[0].relu() for one in maps])


class Pairs(Base):
    """One encoder for both texts of a pair."""

    calls = 2

    def forward(self, ids):
        def encode(text):
            x = self.embed(text)
            return torch.cat([self.pool(conv(x)) for conv in self.convs], 1)

        return self.classify([(encode(ids) - encode(ids.flip(0))).abs()])


class Tagger(Base):
    """Character ids [batch, words, letters], masked and pooled together, before an LSTM."""

    def __init__(self, s):
        super().__init__(s)
        self.words = nn.Embedding(s.tokens, 8)
        self.lstm = nn.LSTM(self.fc.in_features + 8, 8, batch_first=True)
        self.fc = nn.Linear(8, s.classes)

    def layer(self, k):
        return nn.Conv1d(self.s.dim, self.s.filters, k | 1, padding=k // 2)

    def inputs(self, ids):
        letters = ids.view(2, -1, ids.size(1))
        return letters[..., 0], letters

    def spell(self, letters):
        batch, words, length = letters.shape
        x = self.embedding(letters).reshape(batch * words, length, -1).transpose(1, 2)
        maps = [conv(x).transpose(1, 2).reshape(batch, words, length, -1) for conv in self.convs]
        maps = F.relu(torch.cat(maps, dim=-1).contiguous())
        return maps.masked_fill(letters.eq(0).unsqueeze(-1), -1e4).max(dim=-2)[0].clamp(min=0)

    def forward(self, words, letters):
        joined = torch.cat([self.words(words), self.spell(letters)], dim=-1)
        return self.fc(self.lstm(self.dropout(joined))[0])


class TaggerConv2d(Tagger):
    """The words as one side of an image, which filters of height 1 cross."""

    def layer(self, k):
        return nn.Conv2d(self.s.dim, self.s.filters, (1, k), padding=(0, k - 1))

    def spell(self, letters):
        x = self.embedding(letters).permute(0, 3, 1, 2)
        pooled = torch.cat([conv(x).max(dim=3)[0] for conv in self.convs], 1)
        return torch.tanh(pooled).transpose(1, 2)


class TaggerConv3d(Tagger):
    """Conv3d and max_pool3d over [batch, 1, words, letters, dim]."""

    def layer(self, k):
        return nn.Conv3d(1, self.s.filters, (1, k, self.s.dim))

    def spell(self, letters):
        x = self.embedding(letters).unsqueeze(1)
        maps = [F.relu6(conv(x)) for conv in self.convs]
        pooled = [F.max_pool3d(m, (1, m.size(3), 1)).view(*m.shape[:3]) for m in maps]
        return torch.cat(pooled, 1).transpose(1, 2)


class Stacked(Base):
    """Two layers of convolutions with a local response norm between; the second is fused."""

    def __init__(self, s):
        super().__init__(s)
        norm = nn.LocalResponseNorm(3, alpha=0.5)
        self.first = nn.Sequential(nn.Conv1d(s.dim, s.dim, 1), nn.ReLU(), norm)

    def embed(self, ids):
        return self.first(super().embed(ids))
