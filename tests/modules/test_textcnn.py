"""TextCNN and fused_features as drop-ins for the code that people already have."""

import copy
import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils import parametrizations, prune

import fastcnn
from fastcnn import reference
from tests.ops.harness import assert_identical

pytestmark = pytest.mark.filterwarnings("error:fastcnn")


class Tutorial(nn.Module):
    """The usual hand-written model, independent of fastcnn.reference."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(30, 8, padding_idx=29)
        self.convs = nn.ModuleList(nn.Conv2d(1, 6, (width, 8)) for width in (2, 3, 4))
        self.dropout = nn.Dropout(0.5)
        self.fc = nn.Linear(18, 5)

    def forward(self, inputs):
        x = self.embedding(inputs[0]).unsqueeze(1)
        maps = [F.relu(conv(x)).squeeze(3) for conv in self.convs]
        return self.fc(
            self.dropout(torch.cat([F.max_pool1d(m, m.size(2))[..., 0] for m in maps], 1))
        )


def config(**changes):
    fields = {"n_vocab": 30, "embed": 8, "filter_sizes": (2, 3, 4), "num_filters": 6}
    return SimpleNamespace(**fields | {"dropout": 0.5, "num_classes": 5} | changes)


def results(model, inputs):
    torch.manual_seed(1)
    logits = model(inputs)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return [logits, *(g.to_dense() for g in torch.autograd.grad(logits.sin().sum(), trained))]


def test_is_the_tutorial_model_from_the_same_seed():
    tutorial = Tutorial()
    torch.manual_seed(0)
    model = fastcnn.TextCNN.from_config(config(embedding_pretrained=None))
    assert_identical(model.state_dict(), tutorial.state_dict())
    model.load_state_dict(tutorial.state_dict(), strict=True)
    tutorial.load_state_dict(model.state_dict(), strict=True)
    inputs = (torch.randint(30, (7, 12)), torch.ones(7, dtype=torch.long))
    torch.testing.assert_close(results(model, inputs), results(tutorial, inputs))


def test_pretrained_vectors_are_copied_and_tuned():
    vectors = torch.randn(12, 5)
    model = fastcnn.TextCNN.from_config(config(embedding_pretrained=vectors))
    assert_identical(model.embedding.weight.data, vectors)
    assert model.embedding.weight.data_ptr() != vectors.data_ptr()
    assert model.embedding.weight.requires_grad
    assert model.embedding.padding_idx is None


@pytest.mark.parametrize(
    "options",
    [
        {"num_filters": (3, 20, 7), "bias": False},
        {"padding": (1, 0, 4), "mask_padding": True},
        {"pretrained": torch.ones(30, 8).cumsum(0).sin().double(), "freeze_embedding": True},
        {"two_channel": True, "sparse": True, "padding_idx": 0},
    ],
    ids=lambda options: "-".join(options),
)
@pytest.mark.parametrize("length", [2, 12])
def test_options_match_the_layers(options, length):
    plain, model = (kind(30, 8, 5, **options) for kind in (reference.TextCNN, fastcnn.TextCNN))
    model.load_state_dict(plain.state_dict())
    inputs = (torch.randint(30, (7, length)), torch.randint(length + 1, (7,)))
    torch.testing.assert_close(results(model, inputs), results(plain, inputs))
    assert_identical(model.winning_windows(inputs)[1], plain.winning_windows(inputs)[1])


def test_second_channel_is_frozen_and_counts():
    model, ids = fastcnn.TextCNN(30, 8, 5, two_channel=True).eval(), torch.randint(30, (2, 9))
    single = fastcnn.TextCNN(30, 8, 5, pretrained=2 * model.embedding.weight).eval()
    single.convs, single.fc = model.convs, model.fc
    assert_identical(model(ids), single(ids))
    assert not model.static_embedding.weight.requires_grad


def test_masked_text_scores_as_it_does_alone():
    model = fastcnn.TextCNN(30, 8, 5, padding_idx=0, mask_padding=True, padding=1).eval()
    for length in (1, 4, 9):
        text, lengths = torch.randint(1, 30, (1, length)), torch.tensor([length])
        assert_identical(model((F.pad(text, (0, 20)), lengths)), model((text, lengths)))


def test_float_input():
    plain, model = (kind(None, 8, 5) for kind in (reference.TextCNN, fastcnn.TextCNN))
    model.load_state_dict(plain.state_dict())
    x = torch.randn(3, 10, 8)
    torch.testing.assert_close(results(model, x), results(plain, x))


def test_sees_changes_made_through_data():
    model, ids = fastcnn.TextCNN(30, 8, 5).eval(), torch.randint(30, (2, 9))
    model(ids)
    for parameter in model.parameters():
        parameter.data.add_(torch.randn_like(parameter))
        with fastcnn.use_backend("reference"):
            expected = model(ids)
        torch.testing.assert_close(model(ids), expected, rtol=1e-5, atol=1e-4)


def _forked_logits(model, ids):
    torch.set_num_threads(1)  # as DataLoader's workers do
    return model(ids).tolist()


def test_copies_threads_and_forked_workers():
    model, ids = fastcnn.TextCNN(30, 8, 5).eval(), torch.randint(30, (40, 9))
    expected = model(ids)
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model)), *[model] * 20]
    with ThreadPoolExecutor(4) as pool:
        for logits in pool.map(lambda twin: twin(ids), copies):
            assert_identical(logits, expected)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        torch.testing.assert_close(torch.tensor(pool.apply(_forked_logits, (model, ids))), expected)
    torch.testing.assert_close(model.to(torch.float64)(ids).float(), expected)
    assert model.to("meta")(ids.to("meta")).shape == (40, 5)


def test_forward_derivatives_and_vmap_take_the_reference():
    model, ids = fastcnn.TextCNN(30, 8, 5).eval(), torch.randint(30, (3, 2, 9))
    with pytest.warns(RuntimeWarning, match="torch.func"):
        mapped = torch.vmap(model)(ids)
    torch.testing.assert_close(mapped, model(ids.flatten(0, 1)).view(3, 2, 5))
    x, tangent = torch.randn(2, 2, 9, 8)
    for layer in (model, fastcnn.LocalResponseNorm(3, 1.0)):
        with torch.no_grad(), forward_ad.dual_level():
            pushed = forward_ad.unpack_dual(layer(forward_ad.make_dual(x, tangent))).tangent
        (grad,) = torch.autograd.grad(layer(leaf := x.clone().requires_grad_()).sum(), leaf)
        torch.testing.assert_close(pushed.sum(), (grad * tangent).sum())


def own_features(ids, embedding, convs):
    x = embedding(ids).transpose(1, 2)
    return torch.cat([F.relu(conv(x)).amax(dim=2) for conv in convs], 1)


def test_fused_features_on_conv1d_layers():
    embedding, ids = nn.Embedding(30, 8), torch.randint(30, (4, 12))
    normed = parametrizations.weight_norm(nn.Conv1d(8, 4, 3, padding=2))
    convs = [nn.Conv1d(8, 5, 3, padding="same", bias=False), nn.Conv1d(8, 3, 1), normed]
    torch.testing.assert_close(
        fastcnn.fused_features(ids, embedding, convs), own_features(ids, embedding, convs)
    )


class Doubled(nn.Conv1d):
    def forward(self, x):
        return 2 * super().forward(x)


def hooked():
    conv = nn.Conv1d(8, 4, 3)
    conv.register_forward_hook(lambda _, __, output: -output)
    return conv


@pytest.mark.parametrize(
    ("name", "embedding_options", "make_conv"),
    [
        ("stride", {}, lambda: nn.Conv1d(8, 4, 3, stride=2)),
        ("dilation", {}, lambda: nn.Conv1d(8, 4, 3, dilation=2)),
        ("groups", {}, lambda: nn.Conv1d(8, 4, 3, groups=2)),
        ("padding_mode", {}, lambda: nn.Conv1d(8, 4, 3, padding=1, padding_mode="circular")),
        ("own forward", {}, lambda: Doubled(8, 4, 3)),
        ("hooks", {}, hooked),
        ("pruning", {}, lambda: prune.l1_unstructured(nn.Conv1d(8, 4, 3), "weight", 0.5)),
        ("max_norm", {"max_norm": 1.0}, lambda: nn.Conv1d(8, 4, 3)),
        ("scale_grad_by_freq", {"scale_grad_by_freq": True}, lambda: nn.Conv1d(8, 4, 3)),
    ],
)
def test_options_that_the_kernels_lack_are_honoured_and_named(name, embedding_options, make_conv):
    layers = (torch.randint(30, (4, 12)), nn.Embedding(30, 8, **embedding_options), [make_conv()])
    with pytest.warns(RuntimeWarning, match=name):
        torch.testing.assert_close(fastcnn.fused_features(*layers), own_features(*layers))


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="2 entries for 3"):
        fastcnn.TextCNN(30, 8, 5, num_filters=(1, 2))
    with pytest.raises(ValueError, match=r"kernel_sizes=\(0,\)"):
        fastcnn.TextCNN(30, 8, 5, (0,))
    with pytest.raises(ValueError, match=r"\[3, 3\]"):
        fastcnn.TextCNN(30, 8, 5, pretrained=torch.ones(3, 3))
    with pytest.raises(ValueError, match="lengths"):
        fastcnn.TextCNN(30, 8, 5, mask_padding=True)(torch.ones(1, 9).long())
    with pytest.raises(TypeError, match="float32"):
        fastcnn.TextCNN(30, 8, 5)(torch.ones(1, 9))


@pytest.mark.parametrize("activation", [None, "tanh", torch.nn.ELU(0.5)], ids=str)
def test_another_activation_in_the_model_and_on_its_layers(activation):
    model = fastcnn.TextCNN(20, 6, 3, activation=activation).double()
    ids = torch.randint(20, (2, 4, 9))
    apply = {None: torch.nn.Identity(), "tanh": torch.tanh}.get(activation, activation)
    x = model.embedding(ids.flatten(0, 1)).unsqueeze(1)
    expected = torch.cat([apply(conv(x)).amax((2, 3)) for conv in model.convs], 1).view(2, 4, -1)
    torch.testing.assert_close(model.features(ids), expected)
    layers = (ids, model.embedding, model.convs)
    torch.testing.assert_close(fastcnn.fused_features(*layers, activation=activation), expected)
    model.convs[0].register_forward_hook(lambda *_: None)
    with pytest.warns(RuntimeWarning, match="hooks"):
        torch.testing.assert_close(model.features(ids), expected)


def test_a_model_saved_whole_before_it_had_an_activation_loads():
    model, ids = fastcnn.TextCNN(20, 6, 3).eval(), torch.randint(20, (2, 9))
    expected = model(ids)
    del model.activation
    assert torch.equal(pickle.loads(pickle.dumps(model))(ids), expected)
