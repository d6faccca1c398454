"""With another program keeping one core busy: the default threads against one thread.

The ratio is one thread's time over the default's, so a target of 0.77 allows 1.3 times as long.
"""

import os
import subprocess
import sys

import pytest
import torch

import fastcnn
from bench.timing import forward_backward, rotate
from bench.workloads import REAL, TITLES, examples

pytestmark = pytest.mark.skipif(torch.get_num_threads() < 2, reason="needs two threads")

# Long enough for a turn to include what it costs to find out that the machine is busy.
TURN = 1.5


@pytest.fixture
def compare_busy(compare):
    """Times `call` on PyTorch's default number of threads, which fastcnn follows, and on one."""
    default = torch.get_num_threads()

    def on_threads(count, call):
        def run():
            if torch.get_num_threads() != count:
                torch.set_num_threads(count)
            return call()

        return run

    def run(workload, call, most_slowdown):
        spin = f"import os\nwhile os.getppid() == {os.getpid()}: pass"
        # In a session of its own, the scheduler gives it a whole core and not a share of ours.
        with subprocess.Popen([sys.executable, "-c", spin], start_new_session=True) as neighbour:
            try:
                ours, peers = on_threads(default, call), {"one thread": on_threads(1, call)}
                options = {"target": round(1 / most_slowdown, 2), "rounds": 3, "turn": TURN}
                compare("beside a busy core", workload, ours, peers, **options)
            finally:
                neighbour.kill()

    yield run
    torch.set_num_threads(default)


@pytest.fixture(scope="module")
def classifier():
    texts, labels = examples(TITLES, "train")
    return fastcnn.Classifier(epochs=1, device="cpu").fit(texts[::4], labels[::4])


def test_frozen_batch(compare_busy):
    frozen = fastcnn.freeze(REAL[0].model().eval())
    compare_busy("frozen batch", rotate(frozen, [ids for ids, _ in REAL[0].batches()]), 1.3)


@pytest.mark.parametrize("compressed", [False, True], ids=["plain", "compressed"])
def test_prediction(compare_busy, classifier, compressed):
    model, texts = classifier.compress() if compressed else classifier, examples(TITLES, "test")[0]
    batches = [texts[start : start + 500] for start in range(0, len(texts), 500)]
    name = "predict 500 titles" + ", compressed" * compressed
    compare_busy(name, rotate(model.predict, batches), 1.3)


@pytest.mark.parametrize("preset", [None, "thucnews"], ids=["default", "preset"])
def test_fit(compare_busy, preset):
    texts, labels = (column[::16] for column in examples(TITLES, "train"))
    classifier = fastcnn.Classifier(preset, epochs=1, device="cpu")
    name = f"fit {len(texts):,} titles" + (f", preset {preset}" if preset else "")
    compare_busy(name, lambda: classifier.fit(texts, labels), 1.3)


def test_module(compare_busy):
    step = rotate(forward_backward(REAL[0].model()), REAL[0].batches())
    compare_busy("a module's forward + backward", step, 2.5)
