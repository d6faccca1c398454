"""Models in many styles give their own results, fused where they can be."""

import warnings

import pytest
import torch

from tests.acceleration.harness import SIZES, Operators, assert_same, fused_calls, texts, twins
from tests.acceleration.lookalikes import LOOKALIKES
from tests.acceleration.zoo import ZOO

pytestmark = pytest.mark.filterwarnings("error:fastcnn", "ignore:Using padding='same'")

CONVOLUTIONS = ("convolution", "conv1d", "conv2d", "conv3d")
MODES = pytest.mark.parametrize("mode", ["training", "eval", "inference"])
ON_EVERY_BACKEND = "Tutorial Amax SameLength TwoChannels NormalisedBlocks Tagger"


def in_mode(mode, *models):
    for model in models:
        model.train(mode == "training")
    return torch.inference_mode(mode == "inference")


@MODES
@pytest.mark.parametrize("name", ZOO)
def test_the_zoo_is_fused_and_unchanged(name, mode):
    plain, fast = twins(ZOO[name])
    fuses = plain.fuses_in_training or mode != "training"
    shapes = [(6, 12), (2, 4), (4, 31), (4, 31)]
    with in_mode(mode, plain, fast), warnings.catch_warnings():
        warnings.simplefilter("default" if fuses else "ignore", append=fuses)
        for index, (batch, length) in enumerate(shapes):
            inputs = plain.inputs(texts(batch, SIZES.length if plain.fixed_length else length))
            with fused_calls() as groups:
                assert_same(plain, fast, inputs)
            if index or mode == "inference":
                assert len(groups) == plain.calls * fuses
        with Operators() as ran:
            fast(*inputs)
    assert ran.names.count("conv_pool_forward") == plain.calls * fuses
    assert not fuses or sum(map(ran.names.count, CONVOLUTIONS)) == (name == "Stacked")


@pytest.mark.parametrize("name", [name for name in ZOO if "Tagger" not in name])
def test_a_single_text(name):
    plain, fast = (model.eval() for model in twins(ZOO[name]))
    for _ in range(2):
        with fused_calls() as groups:
            assert_same(plain, fast, plain.inputs(texts(1)))
    assert len(groups) == plain.calls


@pytest.mark.parametrize("name", [*ON_EVERY_BACKEND.split(), "EncoderHead"])
def test_on_every_backend(name, target):
    plain, fast = (model.eval() for model in twins(ZOO[name], torch.float32, target.device))
    if name == "Tagger":  # cuDNN's LSTM has a backward pass only in training
        plain.train(), fast.train()
    inputs = plain.inputs(texts(4).to(target.device))
    fast(*inputs)
    with fused_calls() as groups:
        assert_same(plain, fast, inputs, tolerance=2e-2 if target.tf32 else 1e-4)
    assert len(groups) == 1


@MODES
@pytest.mark.parametrize("name", LOOKALIKES)
def test_lookalikes_run_as_written_and_say_why(name, mode):
    plain, fast = twins(LOOKALIKES[name])
    with (
        in_mode(mode, plain, fast),
        pytest.warns(RuntimeWarning, match=f"fused nothing in {name}.*{plain.reason}") as caught,
    ):
        for length in (12, 9, 20):
            assert_same(plain, fast, (texts(6, length),))
    assert len(caught) == 1
