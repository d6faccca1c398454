"""Where fusing is tempting, and would change a result."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fastcnn
from tests.acceleration.harness import SIZES, assert_same, fused_calls, texts, twins
from tests.acceleration.variants import FLOATS, IDS, NONE, Reversed, fusions, variant
from tests.acceleration.zoo import ZOO, Amax, Base, NormalisedBlocks

pytestmark = pytest.mark.filterwarnings("ignore:fastcnn.accelerate fused nothing")


def zero_early_tokens(self, ids):
    x = self.embedding(ids)
    x[:, 0] = 0
    return x.mT


def change_ids_after_the_lookup(self, ids):
    ids = ids.clone()
    with torch.no_grad():
        x = self.embedding(ids)
    ids.fill_(1)
    return x.mT


def change_the_table_after_the_lookup(self, ids):
    x = self.embedding(ids)
    self.embedding.weight.data[1:] *= 0.9
    return x.mT


def look_up_with_a_norm_afterwards(self, ids):
    x = self.embedding(ids)
    F.embedding(ids, self.embedding.weight, max_norm=2.0)
    return x.mT


def also_average(self, ids):
    x = self.embed(ids)
    return self.classify([self.pool(conv(x)) + x.mean() for conv in self.convs])


def edit_the_maxima(self, scores):
    pooled = scores.tanh().max(2, keepdim=True)[0]
    view = pooled.squeeze(2)
    pooled.mul_(2)
    return view


def partly_without_gradients(self, scores):
    with torch.no_grad():
        squashed = scores.tanh()
    return squashed.max(2)[0] + self.fc.bias[0]


EMBEDDINGS = {
    "edited": (zero_early_tokens, FLOATS),
    "ids edited": (change_ids_after_the_lookup, FLOATS),
    "table edited": (change_the_table_after_the_lookup, FLOATS),
    "table rescaled": (look_up_with_a_norm_afterwards, FLOATS),
    "view for transpose": (lambda m, ids: m.embedding(ids).view(len(ids), SIZES.dim, -1), FLOATS),
    "custom function": (lambda m, ids: Reversed.apply(m.embedding(ids)).mT, FLOATS),
    "Variable": (lambda m, ids: torch.autograd.Variable(m.embedding(ids)).mT, FLOATS),
    "reflected": (lambda m, ids: F.pad(m.embedding(ids).mT, (1, 1), "reflect"), FLOATS),
    "padded with ones": (lambda m, ids: F.pad(m.embedding(ids).mT, (1, 1), value=1), FLOATS),
    "detached": (lambda m, ids: m.embedding(ids).detach().mT, IDS),
    "sliced": (lambda m, ids: m.embedding(ids)[1:, 2::2].mT, IDS),
    "int32": (lambda m, ids: m.embedding(ids.int()).to(torch.float64).mT, IDS),
    "strided ids": (lambda m, ids: m.embedding(ids.t()[1:]).permute(1, 2, 0), IDS),
}
POOLS = {
    "numpy's names": (lambda m, s: s.max(axis=2, keepdims=True)[0][..., 0], IDS),
    "tensor for a size": (lambda m, s: s.view(torch.tensor(len(s)), 5, -1).max(2)[0], IDS),
    "saturated": (lambda m, s: (s * 1000).tanh().max(2)[0], IDS),
    "flat": (lambda m, s: F.hardtanh(s, -0.1, 0.1).amax(2), IDS),
    "threshold": (lambda m, s: nn.Threshold(0.2, 1e-6)(s).max(2)[0], IDS),
    "threshold that drops": (lambda m, s: F.threshold(s, 0.2, 5.0).max(2)[0], NONE),
    "clamp": (lambda m, s: s.clamp(min=0).max(2)[0], IDS),
    "clamp in place": (lambda m, s: s.clamp_(-0.2, 0.4).max(2)[0], IDS),
    "clamp from above": (lambda m, s: torch.clamp_max(s, 0.4).amax(2), IDS),
    "clamp on relu's zeros": (lambda m, s: s.relu().clamp(0, 1).max(2)[0], NONE),
    "negated": (lambda m, s: (s * -1).max(2)[0], NONE),
    "signed scales": (lambda m, s: (s.relu() * m.fc.weight[0, :5, None]).max(2)[0], IDS),
    "maxima edited": (edit_the_maxima, IDS),
    "maxima reversed": (lambda m, s: Reversed.apply(s.max(2)[0]), IDS),
    "maxima copied": (lambda m, s: torch.autograd.Variable(s.max(2)[0]) + m.fc.bias[0], IDS),
    "scores reversed": (lambda m, s: Reversed.apply(s).max(2)[0], NONE),
    "no gradients": (partly_without_gradients, NONE),
    "first window dropped": (lambda m, s: s[:, :, 1:].max(2)[0], NONE),
    "over everything": (lambda m, s: s.max().expand(len(s), 5), NONE),
    "checkpointed": (lambda m, s: checkpoint(m.dropout, s.max(2)[0], use_reentrant=False), IDS),
    "scores checkpointed": (
        lambda m, s: checkpoint(lambda s: s.tanh().max(2)[0], s, use_reentrant=False),
        NONE,
    ),
}


@pytest.mark.parametrize("name", EMBEDDINGS)
def test_between_lookup_and_convolution(name):
    embed, expected = EMBEDDINGS[name]
    assert fusions(variant(embed=embed)) == expected


@pytest.mark.parametrize("name", POOLS)
def test_between_convolution_and_head(name):
    pool, expected = POOLS[name]
    assert fusions(variant(pool=pool)) == expected


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("reach", [lambda table: table.data, lambda table: table], ids=["data", ""])
def test_a_table_that_its_owner_changes_before_the_backward_pass(reach, create_graph, sparse):
    def gradients(model, ids):
        torch.manual_seed(0)
        model.embedding.sparse, parameters = sparse, list(model.parameters())
        loss = model(ids).square().sum()
        with torch.no_grad():
            reach(model.embedding.weight).mul_(-0.9)
        found = torch.autograd.grad(loss, parameters, create_graph=create_graph)
        if create_graph:
            found += torch.autograd.grad(sum(g.square().sum() for g in found[1:]), parameters)
        return [gradient.to_dense() for gradient in found]

    plain, fast = twins(Base)
    for ids in (texts() for _ in range(3)):
        with fused_calls() as groups:
            assert_close(gradients(fast, ids), gradients(plain, ids), rtol=1e-11, atol=1e-11)
    assert [type(branch.source).__name__ for branch in groups[0].branches] == IDS


def test_a_table_that_changes_after_the_max_and_before_the_backward_pass():
    def forward(self, ids):
        logits = Base.forward(self, ids)
        self.embedding.weight.data.mul_(0.5)
        return logits

    assert fusions(variant(forward=forward)) == FLOATS


def test_clamp_where_a_blank_window_comes_to_score_its_bound():
    plain, fast = twins(variant(pool=lambda m, s: s.clamp(min=0).max(2)[0]))
    for call in range(4):
        if call == 3:
            for model in (plain, fast):
                model.convs[0].bias.data.zero_()
        with fused_calls() as groups:
            assert_same(plain, fast, (texts(30),))
        widths = [branch.width for group in groups for branch in group.branches]
        assert (SIZES.widths[0] in widths) == (call in (1, 2))


@pytest.mark.parametrize("scale", [None, 2], ids=["ids", "floats"])
@pytest.mark.parametrize("rank", [1, 2])
def test_a_text_with_no_batch_dimension(rank, scale):
    def forward(self, ids):
        x = self.embedding(ids[0]) if scale is None else scale * self.embedding(ids[0])
        x = x.T if rank == 1 else x[None]
        return self.classify([conv(x).relu().flatten(1).max(1)[0][None] for conv in self.convs])

    layer = Base.layer if rank == 1 else ZOO["Tutorial"].layer
    batches = [texts(1, length) for length in (9, 4, 12, 12)]
    assert fusions(variant(forward=forward, layer=layer), batches) == (FLOATS if scale else IDS)


def test_filters_that_the_loss_does_not_reach_get_no_gradient():
    """With zeros in its place, Adam would go on moving them."""

    def forward(self, ids):
        x = self.embed(ids)
        pooled = [self.pool(conv(x)) for conv in self.convs]
        return [head.tanh() for head in pooled]

    found, batches = [], [texts() for _ in range(6)]
    for model in twins(variant(forward=forward)):
        optimizer = torch.optim.AdamW(model.parameters())
        for task, ids in enumerate(batches):
            optimizer.zero_grad()
            with fused_calls() as groups:
                heads = model(ids)
            heads[task % 3].sum().backward(retain_graph=True)
            heads[0].sum().backward()
            optimizer.step()
        found.append(model.state_dict())
    assert [len(group.branches) for group in groups] == [3]
    assert_close(*found)


def test_a_lookup_with_a_second_use():
    assert fusions(variant(forward=also_average)) == FLOATS


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"max_norm": 1.0}, FLOATS),
        ({"scale_grad_by_freq": True}, FLOATS),
        ({"sparse": True}, IDS),
        ({"sparse": True, "padding_idx": -2}, IDS),
    ],
    ids=str,
)
def test_options_of_the_embedding(options, expected):
    model = variant()
    model.embedding = nn.Embedding(SIZES.tokens, SIZES.dim, **options)
    assert fusions(model) == expected


def test_sparse_adam_sees_the_same_rows():
    """It moves every row that the gradient lists, even with zeros."""
    models = twins(variant())
    batches = [texts(2, 200) for _ in range(4)]
    for model in models:
        model.eval().embedding.sparse = True
        optimizer = torch.optim.SparseAdam(model.embedding.parameters())
        for ids in batches:
            optimizer.zero_grad()
            model(ids).sum().backward()
            optimizer.step()
    assert_close(*(model.embedding.weight for model in models))


class Standardised(nn.Conv1d):
    def forward(self, x):
        return F.conv1d(x, self.weight - self.weight.mean(), self.bias) + 1


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize(
    "change",
    [
        lambda convs: prune.random_unstructured(convs[0], "weight", 0.5),
        lambda convs: nn.utils.weight_norm(convs[0]),
        lambda convs: nn.utils.spectral_norm(convs[0]),
        lambda convs: nn.utils.parametrizations.spectral_norm(convs[1]),
        lambda convs: convs.__setitem__(1, convs[0]),
        lambda convs: setattr(convs[0], "__class__", Standardised),
        lambda convs: convs[0].requires_grad_(False),
        lambda convs: convs[0].register_forward_hook(lambda conv, inputs, output: output * 2),
    ],
    ids=["pruned", "weight_norm", "old spectral", "spectral", "tied", "subclass", "fixed", "hook"],
)
def test_computed_and_tied_weights(change):
    plain = variant().double()
    fast = fastcnn.accelerate(copy.deepcopy(plain))
    for model in (plain, fast):
        torch.manual_seed(1)
        change(model.convs)
    for _ in range(3):
        with fused_calls() as groups:
            assert_same(plain, fast, (texts(),))
    assert [len(group.branches) for group in groups] == [3]


@pytest.mark.parametrize("pool", ["amax", "max", "max_pool1d"])
@pytest.mark.parametrize(
    "tie", ["padding", "equal rows", "zero rows", "equal taps", "zero filters"]
)
def test_tied_windows(pool, tie):
    pools = {
        "amax": lambda m, s: s.amax(2),
        "max": lambda m, s: s.max(2)[0],
        "max_pool1d": lambda m, s: F.max_pool1d(s, s.size(2))[..., 0],
    }
    layer = lambda m, k: nn.Conv1d(SIZES.dim, SIZES.filters, k, padding=k)  # noqa: E731
    model = variant(pool=pools[pool], layer=layer)
    model.embedding.padding_idx = None
    for parameter in model.parameters():  # so that every order of summing gives the same ties
        parameter.data = (parameter.data * 2**18).round() / 2**18
    table = model.embedding.weight.data
    table[0] = 0 if tie == "zero rows" else 3
    if tie == "equal rows":
        table[1:12] = 3
    for conv in model.convs:
        if tie == "equal taps":
            conv.weight.data[:] = conv.weight.data[..., :1].clone()
        conv.weight.data *= tie != "zero filters"
    assert fusions(model) == (NONE if pool == "amax" and tie != "padding" else IDS)


def test_amax_on_repeated_floats():
    embed = lambda m, ids: (m.embedding(ids) + 1).mT  # noqa: E731
    assert fusions(variant(embed=embed, pool=Amax.pool)) == NONE


def test_a_batch_norm_scale_of_zero():
    model = NormalisedBlocks(SIZES)
    model.convs[0][1].weight.data[2] = 0
    assert fusions(model, training=False) == ["Vectors"] * 2


def masked(apply, padding=0):
    def forward(self, ids):
        x = self.embed(ids)
        maps = [conv(x) for conv in self.convs]
        kept = [F.pad(ids != 0, (0, 9))[:, None, : one.size(2)] for one in maps]
        return self.classify([apply(*pair).clamp(min=-9) for pair in zip(maps, kept, strict=True)])

    layer = lambda m, k: nn.Conv1d(SIZES.dim, SIZES.filters, k, padding=padding * (k - 1))  # noqa: E731
    return variant(forward=forward, layer=layer)


MASKS = {
    "-inf": lambda s, kept: s.masked_fill(~kept, -torch.inf).max(2)[0],
    "a fill that can win": lambda s, kept: s.masked_fill(~kept, 0.3).max(2)[0],
    "where": lambda s, kept: torch.where(~kept, torch.full_like(s, -1e9), s).amax(2),
    "times": lambda s, kept: (kept.type_as(s) * s).max(2)[0],
    "minus": lambda s, kept: (s.tanh() - ~kept * 1e30).max(2)[0] / 1e30,
}


@pytest.mark.parametrize("name", MASKS)
def test_masks_with_an_empty_text_and_other_lengths_for_each_width(name):
    batches = [texts() for _ in range(3)]
    batches[-1][3] = 0
    assert fusions(masked(MASKS[name]), batches) == IDS


def test_a_mask_that_fails_in_one_batch_and_holds_again():
    model, batches = masked(MASKS["-inf"]), [texts() for _ in range(5)]
    batches[2][0, 3] = 0
    assert fusions(model, batches[:3]) == NONE
    assert fusions(model, batches) == IDS


def test_a_mask_that_keeps_only_part_of_the_padding():
    assert fusions(masked(MASKS["-inf"], padding=1)) != IDS


@pytest.mark.parametrize("name", ["times", "minus"])
def test_a_masked_nan_spreads_as_written(name):
    model = masked(MASKS[name])
    model.embedding.weight.data[0] = torch.nan
    assert fusions(model) == NONE


def test_a_transformer_keeps_its_fast_path_which_zeroes_the_padding():
    def embed(self, ids):
        return self.encoder(self.embedding(ids), src_key_padding_mask=ids == 0).mT

    model = variant(embed=embed)
    layer = nn.TransformerEncoderLayer(SIZES.dim, 2, 8, batch_first=True)
    model.encoder = nn.TransformerEncoder(layer, 1)
    assert fusions(model) == FLOATS


@pytest.mark.parametrize("name", ["Amax", "TwoChannels", "Stacked"])
def test_a_penalty_on_the_gradients(name):
    def penalised(model):
        def call(ids):
            loss = model(ids).square().sum()
            grads = torch.autograd.grad(loss, model.embedding.weight, create_graph=True)
            return grads[0].square().sum()

        return call

    models, ids, found = twins(ZOO[name]), texts(), []
    for model in models:
        model.eval()(ids)
        with fused_calls() as groups:
            penalised(model)(ids).backward()
        found.append([parameter.grad for parameter in model.parameters()])
    assert groups
    assert_close(*found)


@pytest.mark.parametrize(
    ("ids", "error"),
    [
        (torch.ones(2, 3, dtype=torch.int64), RuntimeError),
        (torch.full((2, 9), SIZES.tokens), IndexError),
        (torch.ones(2, 9), RuntimeError),
    ],
    ids=["short", "unknown id", "floats"],
)
def test_bad_input_raises_as_written_and_leaves_nothing_behind(ids, error):
    plain, fast = twins(variant())
    fast(texts())
    for model in (plain, fast):
        with pytest.raises(error):
            model(ids)
    assert not torch.overrides.has_torch_function([ids])
    assert_same(plain, fast, (texts(),))


def test_an_empty_batch():
    plain, fast = twins(variant())
    for ids in (texts(), texts()[:0], texts()):
        assert_same(plain, fast, (ids,))
