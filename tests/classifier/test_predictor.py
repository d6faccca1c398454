"""The native predictor: its results, its table of projections, and threads and forks."""

import dataclasses
import io
import os
import pickle
import signal
import sys
import threading
import time
import unicodedata
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import fastcnn
from fastcnn.runtime import model as model_module
from fastcnn.runtime import storage
from fastcnn.runtime.predictor import NativePredictor
from fastcnn.text.composition import compose, may_compose
from tests.classifier.sample import TEXTS
from tests.released import models as released

ALL = [*TEXTS, *released.TEXTS, "\ud800😀", "x" * 70 + " " + "y" * 200, "球" * 5000]


@pytest.fixture(scope="module", params=["plain", "compressed"])
def folder(request, fitted, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    (fitted if request.param == "plain" else fitted.compress()).save(folder)
    return folder


def in_numpy(model):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(model_module, "extension", lambda: None)
        twin = dataclasses.replace(model)
    assert isinstance(model.predictor, NativePredictor)
    assert not isinstance(twin.predictor, NativePredictor)
    return twin


def assert_agree(model, twin, texts):
    (ours, cut), (theirs, their_cut) = (m.predictor.logits(texts, 2, True) for m in (model, twin))
    np.testing.assert_allclose(ours, theirs, atol=2e-5)
    assert cut == their_cut


@pytest.mark.parametrize("name", [n for n in released.NAMES if "cnn" not in n and "fcn" not in n])
def test_numpy_gives_the_native_results(name):
    model = released.load(name).fitted
    twin = in_numpy(model)
    assert_agree(model, twin, ALL[-16:])
    ids = model.encoder.encode(TEXTS[:3], model.max_length).padded(model.max_length, model.margin)
    ours, theirs = (m.predictor.winning_windows(ids) for m in (model, twin))
    np.testing.assert_allclose(ours[1], theirs[1], atol=1e-5)
    assert (ours[2] == theirs[2]).mean() > 0.95  # rounding decides between equal windows


def test_compressed_rows_are_decoded_as_in_numpy(folder):
    model = fastcnn.load(folder).fitted
    assert_agree(model, in_numpy(model), ALL)


@pytest.fixture(scope="module")
def composing():
    texts = ["é e 한 하 ≠ =", "ée Å 각 a ΅ ¨"] * 4
    options = {"tokenizer": "english", "max_length": 4, "stop_words": ["≠"], "dev_fraction": 0}
    with pytest.warns(UserWarning, match="longer than"):
        classifier = fastcnn.Classifier(epochs=1, embed_dim=8, num_filters=8, **options)
        model = classifier.fit(texts, [0, 1] * 4).fitted
    return model, in_numpy(model)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.text("ea =¨\u0301\u0338\u030a\u1112\u1161\u11ab하\u212b", max_size=12), min_size=1)
)
@example(["a a a a =\u0338", "a a a e\u0301"])
def test_texts_are_composed_wherever_that_changes_them(composing, texts):
    assert_agree(*composing, texts)


def test_no_character_composes_unannounced():
    for character in map(chr, range(0x30000)):
        parts = unicodedata.normalize("NFD", character)
        if len(parts) > 1 and compose(parts) == character:
            assert all(map(may_compose, parts[1:])), hex(ord(character))
        assert may_compose(character) or not unicodedata.combining(parts[0])


@pytest.mark.parametrize("budget", [0, 5000, 1 << 30])
def test_results_depend_on_neither_budget_nor_order_nor_threads(folder, budget):
    expected = fastcnn.load(folder, workers=1).predict_logits(ALL)
    classifier = fastcnn.load(folder, workers=3, memory_budget=budget)
    alone = [classifier.predict_logits([text]) for text in ALL[::-1]]
    np.testing.assert_array_equal(np.concatenate(alone[::-1]), expected)
    np.testing.assert_array_equal(classifier.predict_logits(ALL), expected)


def test_the_table_holds_the_ids_seen_while_the_budget_lasts(folder):
    classifier = fastcnn.load(folder)
    model = classifier.fitted
    assert model.predictor.tabulated_rows == 0
    for texts in (TEXTS[:1], TEXTS[:50], TEXTS[:50]):
        classifier.predict(texts)
        seen = {0, *model.encoder.encode(texts, model.max_length).ids.tolist()}
        assert model.predictor.tabulated_rows == len(seen)
    small = fastcnn.load(folder, memory_budget=10 * 4 * 16 * (1 + 2 + 3))
    small.predict(TEXTS)
    assert small.fitted.predictor.tabulated_rows == 10
    with pytest.raises(ValueError, match="memory_budget"):
        fastcnn.load(folder, memory_budget=-1)


def test_eight_threads_race_to_the_first_prediction(folder):
    expected = fastcnn.load(folder).predict_logits(ALL)
    for _ in range(10):
        classifier, start = fastcnn.load(folder, workers=2), threading.Barrier(8)

        def race(_, classifier=classifier, start=start):
            start.wait()
            return classifier.predict_logits(ALL)

        with ThreadPoolExecutor(8) as pool:
            for found in pool.map(race, range(8)):
                np.testing.assert_array_equal(found, expected)


def test_other_threads_run_during_a_prediction(saved):
    classifier, texts = fastcnn.load(saved, workers=1), ["球队夺冠" * 500] * 2000
    classifier.predict(texts[:1])
    done, interval = [], sys.getswitchinterval()
    worker = threading.Thread(target=lambda: done.append(classifier.predict_logits(texts)))
    sys.setswitchinterval(100)  # so this thread goes on only if the worker lets go
    try:
        worker.start()
        assert not done
    finally:
        sys.setswitchinterval(interval)
        worker.join()


def forked(work):
    """The id of a child that exits with 0 if `work` returns true. A hang kills it."""
    if child := os.fork():
        return child
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(60)
        os._exit(0 if work() else 1)
    finally:
        os._exit(2)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
class TestForks:
    @pytest.fixture
    def job(self, folder):
        expected = fastcnn.load(folder).predict_logits(ALL)
        classifier = fastcnn.load(folder, workers=2)
        return classifier, lambda: np.array_equal(classifier.predict_logits(ALL), expected)

    def test_workers_fill_one_table_for_all(self, job):
        classifier, is_right = job
        for child in [forked(is_right) for _ in range(3)]:
            assert os.waitpid(child, 0)[1] == 0
        rows = classifier.fitted.predictor.tabulated_rows
        assert is_right()
        assert classifier.fitted.predictor.tabulated_rows == rows > 0

    def test_while_another_thread_predicts(self, job):
        _, is_right = job
        with ThreadPoolExecutor(1) as pool:
            results = [pool.submit(is_right) for _ in range(100)]
            children = [forked(is_right) for _ in range(5)]
        assert all(result.result() for result in results)
        assert [os.waitpid(child, 0)[1] for child in children] == [0] * 5

    def test_a_worker_killed_half_way_harms_nobody(self, folder):
        texts = TEXTS * 20
        expected = fastcnn.load(folder).predict_logits(texts)
        for rows in (1, 100, 300, 600):
            classifier = fastcnn.load(folder, workers=2)
            child = forked(lambda classifier=classifier: len(classifier.predict(texts)))
            deadline = time.monotonic() + 60
            while classifier.fitted.predictor.tabulated_rows < rows:
                assert time.monotonic() < deadline
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
            np.testing.assert_array_equal(classifier.predict_logits(texts), expected)


def test_a_pickle_holds_the_saved_form_and_no_class_but_the_classifier(folder):
    classifier = fastcnn.load(folder, memory_budget=5000)
    data, named = pickle.dumps(classifier), []

    class Watching(pickle.Unpickler):
        def find_class(self, module, name):
            named.append(f"{module}.{name}")
            return super().find_class(module, name)

    copy = Watching(io.BytesIO(data)).load()
    assert named == ["fastcnn.classifier.Classifier"]
    assert next(folder.glob("weights-*")).read_bytes() in data
    assert copy.fitted.memory_budget == 5000
    np.testing.assert_array_equal(copy.predict_logits(ALL), classifier.predict_logits(ALL))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_weights_that_were_saved_in_another_type_open(saved, dtype):
    """Earlier releases saved `fitted.network` in whatever type its user had given it."""
    manifest, weights = storage.saved_form(fastcnn.load(saved).fitted)
    tensors = safetensors.torch.load(weights)
    tensors |= {name: t.to(dtype) for name, t in tensors.items() if t.is_floating_point()}
    model = storage.from_saved_form(manifest, safetensors.torch.save(tensors), None, {})
    np.testing.assert_array_equal(model.arrays["fc.weight"], tensors["fc.weight"].float())


@pytest.mark.parametrize("k", [1, 3, 9])
def test_the_top_labels_come_likeliest_first(fitted, k):
    for (labels, shares), row in zip(
        fitted.predict_top(TEXTS, k), fitted.predict_proba(TEXTS), strict=True
    ):
        order = np.argsort(-row)[:k]
        assert labels == fitted.classes_[order].tolist()
        assert shares == pytest.approx(row[order], abs=1e-6)
    assert fitted.predict_top([], k) == []
