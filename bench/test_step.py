"""The whole training step: forward, backward and Adam, in the optimizer's steady state."""

import dataclasses

import numpy as np
import pytest
import torch

import fastcnn
from bench import peers
from bench.test_textcnn import training_target
from bench.timing import rotate, stepper
from bench.workloads import CLASSES, REAL, zipf_ids

WARM_UP_STEPS = 200  # by then rows come to rest as fast as others start to move


def assert_same_training(ours, others, batches):
    """A step's loss depends on the updates before it. Both sides draw the same dropout."""

    def losses(step):
        torch.manual_seed(0)
        return [step(batch) for batch in batches[:1] * 3]

    expected = losses(ours)
    with torch._inductor.config.patch(fallback_random=True):
        for name, step in others.items():
            assert losses(step) == pytest.approx(expected, rel=1e-3), name


def compare_steps(compare, work, name, model, forms, batches, **options):
    """A dense Adam's step costs the same from the start, so the peers need no long warm-up."""
    ours = stepper(model, fastcnn.optim.Adam(model.parameters()))
    others = {
        form_name: stepper(form, torch.optim.Adam(form.parameters(), fused=True))
        for form_name, form in forms.items()
    }
    assert_same_training(ours, others, batches)
    step = rotate(ours, batches)
    for _ in range(WARM_UP_STEPS):
        step()
    rotating = {form_name: rotate(other, batches) for form_name, other in others.items()}
    compare(work, name, step, rotating, **options)


@pytest.mark.parametrize("workload", REAL, ids=lambda workload: workload.name)
def test_whole_step(compare, workload):
    model = workload.model(sparse=True)
    forms = peers.pytorch_forms(model)
    batches, target = workload.batches(), training_target(workload)
    compare_steps(compare, "whole step", workload.name, model, forms, batches, target=target)


@pytest.mark.parametrize("rows", [25_000, 250_000, pytest.param(2_500_000, marks=pytest.mark.full)])
def test_growth_with_the_vocabulary(compare, rows):
    """titles-word's model on Zipf ids over the whole table, so rare rows keep turning up.

    At 2.5M rows each peer holds 6 GB, so only the fastest eager form takes part.
    """
    workload = dataclasses.replace(REAL[2], vocab_size=rows)
    shape = (1000 * workload.batch, workload.length)
    ids = torch.full(shape, rows - 1)
    words = round(workload.filled * workload.length)
    ids[:, :words] = zipf_ids(np.random.default_rng(0), rows - 1, (len(ids), words))
    labels = torch.randint(CLASSES, shape[:1], generator=torch.Generator().manual_seed(0))
    batches = list(zip(ids.split(workload.batch), labels.split(workload.batch), strict=True))
    model = workload.model(sparse=True)
    forms = {"channels-last": peers.ChannelsLast(model)}
    notes = f"{len(ids[: 100 * workload.batch].unique()):,} distinct ids in 100 batches"
    work, name = "whole step by table size", f"{rows:,} rows"
    compare_steps(compare, work, name, model, forms, batches, notes=notes)
