"""TextCNN in bfloat16, on processors that multiply faster in it."""

import pytest
import torch

from bench import peers
from bench.test_textcnn import each, rotating
from bench.timing import assert_agree, forward_backward, rotate
from bench.workloads import HAS_MATRIX_UNITS, REAL, WORST_CASE, encoder_batches, encoder_head

pytestmark = pytest.mark.skipif(
    not HAS_MATRIX_UNITS, reason="without bfloat16 units PyTorch is far slower than in float32"
)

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
    return Autocast(model), {name: Autocast(form) for name, form in forms.items()}


def compare_training(compare, name, model, batches, target):
    ours, forms = under_autocast(model)
    assert_agree(
        ours.eval(), {n: form.eval() for n, form in forms.items()}, batches[0][0], TOLERANCE
    )
    steps = {name: forward_backward(form.train()) for name, form in forms.items()}
    step = rotate(forward_backward(ours.train()), batches)
    compare("forward + backward, bfloat16", name, step, rotating(steps, batches), target=target)


@each([*REAL, WORST_CASE])
def test_forward_backward(compare, workload):
    target = 4 if workload is WORST_CASE else 6
    compare_training(compare, workload.name, workload.model(), workload.batches(), target)


def test_encoder_head_training(compare):
    compare_training(compare, "BERT head", encoder_head(), encoder_batches(), target=2.5)


@torch.no_grad()
def test_encoder_head_inference(compare):
    (ours, forms), texts = under_autocast(encoder_head().eval()), [x for x, _ in encoder_batches()]
    assert_agree(ours, forms, texts[0], TOLERANCE)
    compare(
        "eval(), bfloat16", "BERT head", rotate(ours, texts), rotating(forms, texts), target=1.5
    )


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
