"""TextCNN under bfloat16 autocast.

Without bfloat16 units, autocast makes PyTorch many times slower. The peers then stay in float32,
and no target applies.
"""

import pytest
import torch

from bench import peers
from bench.results import NO_UNITS
from bench.test_textcnn import each, rotating
from bench.timing import assert_agree, forward_backward, rotate
from bench.workloads import HAS_MATRIX_UNITS, REAL, WORST_CASE, encoder_batches, encoder_head

needs_units = pytest.mark.skipif(not HAS_MATRIX_UNITS, reason="needs bfloat16 units")

TOLERANCE = 3e-2


class Autocast(torch.nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            return self.module(x).float()


def under_autocast(model):
    forms = peers.pytorch_forms(model)
    if HAS_MATRIX_UNITS:
        forms = {name: Autocast(form) for name, form in forms.items()}
    return Autocast(model), forms


def compare_training(compare, name, model, batches, target):
    ours, forms = under_autocast(model)
    with torch.no_grad():  # in eager mode: a graph compiled for this one check would cost seconds
        eager = {key: form.eval() for key, form in forms.items() if key != "torch.compile"}
        assert_agree(ours.eval(), eager, batches[0][0], TOLERANCE)
    steps = {name: forward_backward(form.train()) for name, form in forms.items()}
    step = rotate(forward_backward(ours.train()), batches)
    options = {"target": target} if HAS_MATRIX_UNITS else {"notes": NO_UNITS}
    compare("forward + backward, bfloat16", name, step, rotating(steps, batches), **options)


@each([*REAL, WORST_CASE])
def test_forward_backward(compare, workload):
    target = 4 if workload is WORST_CASE else 6
    compare_training(compare, workload.name, workload.model(), workload.batches(), target)


def test_encoder_head_training(compare):
    compare_training(compare, "BERT head", encoder_head(), encoder_batches(), target=2.5)


@needs_units
@torch.no_grad()
def test_encoder_head_inference(compare):
    (ours, forms), texts = under_autocast(encoder_head().eval()), [x for x, _ in encoder_batches()]
    assert_agree(ours, forms, texts[0], TOLERANCE)
    compare(
        "eval(), bfloat16", "BERT head", rotate(ours, texts), rotating(forms, texts), target=1.5
    )


@needs_units
@each([*REAL, WORST_CASE])
@torch.no_grad()
def test_eval_against_openvino(compare, workload):
    pytest.importorskip("openvino")
    model, texts = workload.model().eval(), [ids for ids, _ in workload.batches()]
    ours, forms = Autocast(model), peers.openvino_default(peers.Conv1d(model), texts[0])
    assert_agree(ours, forms, texts[0], TOLERANCE)
    target = 1.2 if workload is WORST_CASE else 3
    compare(
        "eval(), bfloat16",
        workload.name,
        rotate(ours, texts),
        rotating(forms, texts),
        target=target,
    )
