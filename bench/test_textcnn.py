"""TextCNN on the CPU: training, eval() and frozen inference."""

import time

import pytest
import torch

import fastcnn
from bench import peers
from bench.memory import peak_memory_note
from bench.timing import assert_agree, forward_backward, rotate
from bench.workloads import DATA, HAS_MATRIX_UNITS, REAL, WORST_CASE, encoder_batches, encoder_head

TRAINING_TARGETS = {"titles-char": 9, "articles-word": 12, "titles-word": 20, "worst-case": 3}


def each(workloads):
    return pytest.mark.parametrize("workload", workloads, ids=lambda workload: workload.name)


def training_target(workload):
    """Zipf ids reach the whole of a table, which real text of that size does not."""
    target = TRAINING_TARGETS[workload.name]
    return target if DATA else min(target, 9)


def rotating(contenders, inputs):
    return {name: rotate(contender, inputs) for name, contender in contenders.items()}


@each([*REAL, WORST_CASE])
def test_forward_backward(compare, workload):
    model, batches = workload.model(), workload.batches()
    forms = peers.pytorch_forms(model)
    with torch._inductor.config.patch(fallback_random=True):  # the same dropout, to compare
        assert_agree(*_seeded_gradients(model, forms), batches[0], tolerance=1e-3)
    steps = {name: forward_backward(form) for name, form in forms.items()}
    compare(
        "forward + backward",
        workload.name,
        rotate(forward_backward(model), batches),
        rotating(steps, batches),
        target=training_target(workload),
        notes=peak_memory_note(workload),
    )


def _seeded_gradients(model, forms):
    def embedding_gradient(module):
        def run(batch):
            torch.manual_seed(0)
            forward_backward(module)(batch)
            return module.embedding.weight.grad

        return run

    return embedding_gradient(model), {name: embedding_gradient(f) for name, f in forms.items()}


@each([*REAL, WORST_CASE])
@pytest.mark.parametrize("single", [False, True], ids=["batch", "one-text"])
@torch.no_grad()
def test_eval(compare, workload, single):
    model = workload.model().eval()
    texts = [ids for ids, _ in workload.batches(1 if single else None)]
    forms = peers.pytorch_forms(model)
    assert_agree(model, forms, texts[0])
    compare(
        "eval(), one text" if single else "eval()",
        workload.name,
        rotate(model, texts),
        rotating(forms, texts),
        target=1 if single or workload is WORST_CASE else 3,
    )


@each([*REAL, WORST_CASE])
@torch.no_grad()
def test_eval_against_openvino(compare, workload):
    """Ours stays in float32, whatever OpenVINO chooses."""
    pytest.importorskip("openvino")
    model, texts = workload.model().eval(), [ids for ids, _ in workload.batches()]
    forms = peers.openvino_default(peers.Conv1d(model), texts[0])
    assert_agree(model, forms, texts[0], tolerance=3e-2)
    compare("eval(), against OpenVINO", workload.name, rotate(model, texts), rotating(forms, texts))


def test_encoder_head_training(compare):
    model, batches = encoder_head().eval(), encoder_batches()
    forms = peers.pytorch_forms(model)
    assert_agree(model, forms, batches[0][0])
    steps = {name: forward_backward(form.train()) for name, form in forms.items()}
    step = rotate(forward_backward(model.train()), batches)
    compare("forward + backward", "BERT head", step, rotating(steps, batches), target=6)


@torch.no_grad()
def test_encoder_head_inference(compare):
    model, texts = encoder_head().eval(), [x.detach() for x, _ in encoder_batches()]
    forms = peers.pytorch_forms(model) | peers.runtimes(peers.Conv1d(model), texts[0])
    assert_agree(model, forms, texts[0])
    target = 3 if HAS_MATRIX_UNITS else None
    compare("eval()", "BERT head", rotate(model, texts), rotating(forms, texts), target=target)


@each(REAL)
@pytest.mark.parametrize("single", [False, True], ids=["batch", "one-text"])
@torch.no_grad()
def test_frozen(compare, workload, single):
    model = workload.model().eval()
    texts = [ids for ids, _ in workload.batches(1 if single else None)]
    start = time.perf_counter()
    serving = fastcnn.freeze(model)
    notes = f"freezes in {time.perf_counter() - start:.2f} s to {serving.nbytes / 2**20:.0f} MB"
    forms = peers.pytorch_forms(model) | peers.runtimes(peers.Conv1d(model), texts[0])
    assert_agree(serving, forms, texts[0])
    compare(
        "frozen, one text" if single else "frozen",
        workload.name,
        rotate(serving, texts),
        rotating(forms, texts),
        target=8 if single else 20,
        notes="" if single else notes,
    )


@pytest.mark.parametrize("handicap", ["shuffled ids", "1 MB budget"])
@torch.no_grad()
def test_frozen_at_a_disadvantage(compare, handicap):
    workload = REAL[1]
    model, texts = workload.model().eval(), [ids for ids, _ in workload.batches()]
    if handicap == "shuffled ids":
        shuffle = torch.randperm(workload.vocab_size)
        serving, texts = fastcnn.freeze(model), [shuffle[ids] for ids in texts]
    else:
        serving = fastcnn.freeze(model, memory_budget=1 << 20)
    unfrozen = {"fastcnn eval()": model}
    assert_agree(serving, unfrozen, texts[0])
    ours = rotate(serving, texts)
    compare(f"frozen, {handicap}", workload.name, ours, rotating(unfrozen, texts), target=1)
