import dataclasses
import re
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import fastcnn
from fastcnn.server import listening
from tests.classifier.sample import TEXTS
from tests.classifier.test_without_torch import SLIM
from tests.deploying.serving import call, serving
from tests.released import models

ODD_TEXTS = [*models.TEXTS, "half a pair \ud83d", "\0\u2028<b>"]


@pytest.fixture(scope="module")
def classifier():
    return models.load("char").compress()


@pytest.fixture(scope="module")
def port(classifier):
    with serving(classifier, max_bytes=50_000, max_texts=200) as port:
        yield port


def test_predictions_are_the_classifiers(port, classifier):
    expected = [{"label": a, "probability": b} for (a,), (b,) in classifier.predict_top(ODD_TEXTS)]
    assert call(port, "/predict", {"texts": ODD_TEXTS}) == (200, {"results": expected})
    for text, result in zip(ODD_TEXTS, expected, strict=True):
        assert call(port, "/predict", {"text": text}) == (200, pytest.approx(result, abs=2e-6))
    ((labels, shares),) = classifier.predict_top(TEXTS[:1], 4)
    answer = call(port, "/predict", {"text": TEXTS[0], "top_k": 10**30})[1]
    assert answer == {"labels": labels, "probabilities": shares}
    sure, unsure = call(port, "/predict", {"texts": [TEXTS[0], ""], "threshold": 0.6})[1]["results"]
    assert sure["label"] == labels[0] and unsure == {"label": None, "probability": None}
    assert call(port, "/predict", {"texts": []}) == (200, {"results": []})


@pytest.mark.parametrize("label", [None, "food"])
def test_explanations_are_the_classifiers(port, classifier, label):
    expected = list(map(dataclasses.asdict, classifier.explain(ODD_TEXTS, label)))
    answer = call(port, "/explain", {"texts": ODD_TEXTS, "label": label})
    assert answer == (200, {"results": expected})


def test_the_model_and_the_limits_are_stated(port, classifier):
    assert call(port, "/health") == (200, {"status": "ok"})
    assert call(port, "/model")[1] == {
        **{"labels": classifier.classes_.tolist(), "multi_label": False, "explains": True},
        **{"max_bytes": 50_000, "max_texts": 200},
    }


@pytest.mark.parametrize("name", ["label-sets", "label-matrix", "label-numbers", "function"])
def test_other_kinds_of_labels_and_tokenizers(name):
    classifier = models.load(name)
    with serving(classifier) as port:
        results = call(port, "/predict", {"texts": models.TEXTS})[1]["results"]
        found = [
            result["labels"] if "labels" in result else [result["label"]] for result in results
        ]
        assert found == [labels for labels, _ in classifier.predict_top(models.TEXTS)]
        last = classifier.classes_.tolist()[-1]
        for label in (last, str(last)):
            assert call(port, "/explain", {"text": "a", "label": label})[1]["label"] == last


def test_a_character_model_predicts_but_does_not_explain():
    with serving(models.load("charcnn")) as port:
        results = call(port, "/predict", {"texts": models.TEXTS})[1]["results"]
        assert [result["label"] for result in results] == models.expected("charcnn")["labels"]
        status, answer = call(port, "/explain", {"text": "a"})
        assert status == 400 and "only a TextCNN can be explained" in answer["error"]


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("/predict", b"", 400, "not JSON"),
        ("/predict", b"text=hello", 400, "not JSON"),
        ("/predict", '{"text": "球队"}'.encode("gbk"), 400, "not JSON in UTF-8"),
        pytest.param("/predict", b"[" * 40_000, 400, "not JSON", id="nested"),
        ("/predict", b'["a"]', 400, "the body must be an object"),
        ("/predict", b"{}", 400, "either text"),
        ("/predict", b'{"text": "a", "texts": ["b"]}', 400, "either text"),
        ("/predict", b'{"text": ["a"]}', 400, "text must be a string, not a list"),
        ("/predict", b'{"texts": "a"}', 400, "texts must be a list of strings, not a string"),
        ("/predict", b'{"texts": ["a", null]}', 400, "texts[1] must be a string, not null"),
        ("/predict", b'{"text": "a", "topk": 2}', 400, "unknown field 'topk'; use text, texts, to"),
        ("/predict", b'{"text": "a", "top_k": 0}', 400, "top_k must be a whole number from 1"),
        ("/predict", b'{"text": "a", "threshold": 50}', 400, "threshold must be a number from 0"),
        ("/predict", b'{"text": "a", "top_k": true}', 400, "not true"),
        ("/predict", b'{"text": "a", "top_k": NaN}', 400, "not NaN"),
        ("/explain", b'{"text": "a", "label": "cars"}', 400, "no label 'cars'; its labels are"),
        ("/explain", b'{"text": "a", "label": ["food"]}', 400, "label must be one of"),
        pytest.param(
            "/explain", b'{"texts": [%s""]}' % (b'"",' * 200), 413, "201 texts", id="many"
        ),
        pytest.param("/predict", b" " * 50_001, 413, "limit of 50,000 bytes", id="large"),
        ("/predict", None, 405, "takes POST, not GET"),
        ("/classify", b"{}", 404, "/predict"),
    ],
)
def test_a_bad_request_is_told_its_cause(port, path, body, status, cause):
    found, answer = call(port, path, body=body)
    assert found == status and cause in answer["error"]


def test_a_body_of_unstated_length_is_limited_too(port):
    assert call(port, "/predict", body=iter([b'{"text": ', b'"a"}']))[0] == 200
    assert call(port, "/predict", body=iter([b" " * 30_000] * 2))[0] == 413


def test_a_body_far_over_the_limit_still_gets_its_answer(port):
    assert call(port, "/predict", body=b" " * 20_000_000)[0] == 413


def test_a_body_that_never_arrives_is_given_up(port, monkeypatch):
    monkeypatch.setattr("fastcnn.server.queries.BODY_SECONDS", 0.05)
    status, answer = call(port, "/predict", body=b"{", headers={"content-length": "9"})
    assert status == 408 and "did not arrive" in answer["error"]


def test_the_labels_in_an_answer_are_limited(port, monkeypatch):
    monkeypatch.setattr("fastcnn.server.answers.MAX_LABELS", 10)
    assert call(port, "/predict", {"texts": ["a"] * 2, "top_k": 1000})[0] == 200
    assert call(port, "/predict", {"texts": ["a"] * 3, "top_k": 4})[0] == 413


def test_only_local_names_are_answered_by_default(port):
    for host in ("localhost", f"LocalHost:{port}", "[::1]:80", "[::1]"):
        assert call(port, "/model", headers={"host": host})[0] == 200
    status, answer = call(port, "/model", headers={"host": "site.example:80"})
    assert status == 403 and "--allow-host" in answer["error"]
    assert call(port, "/health", headers={"host": "site.example"})[0] == 200


def test_clients_at_once_each_get_their_own_answers(port, classifier):
    def labels(start):
        query = {"texts": TEXTS[start : start + 1 + start % 2 * 20]}
        return query["texts"], call(port, "/predict", query)[1]["results"]

    with ThreadPoolExecutor(8) as pool:
        for texts, results in pool.map(labels, range(len(TEXTS))):
            assert [result["label"] for result in results] == classifier.predict(texts).tolist()


def test_a_slow_request_does_not_hold_up_health_checks():
    started, may_end = threading.Event(), threading.Event()

    def cut(text):
        if text == "slow":
            started.set()
            assert may_end.wait(30)
        return [text]

    classifier = fastcnn.load(models.folder_of("function"), tokenizer=cut)
    with serving(classifier) as port, ThreadPoolExecutor(1) as pool:
        slow = pool.submit(call, port, "/predict", {"text": "slow"})
        assert started.wait(30) and call(port, "/health")[0] == 200
        may_end.set()
        assert slow.result()[0] == 200


def test_the_command_serves_this_machine_without_torch_until_it_is_stopped():
    code = SLIM + "from fastcnn.cli import main; sys.exit(main())"
    options = ["serve", models.folder_of("english"), "--port=0", "--max-texts=2"]
    command = [sys.executable, "-c", code, *options, "--allow-host=app.example"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            port = int(re.search(r"http://127\.0\.0\.1:(\d+)", process.stderr.readline())[1])
            named = {"host": "app.example"}
            assert call(port, "/explain", {"text": "the final game"}, headers=named)[0] == 200
            assert call(port, "/model", headers={"host": "other.example"})[0] == 403
            assert call(port, "/predict", {"texts": ["a"] * 3})[0] == 413
        finally:
            process.send_signal(signal.SIGTERM)
        assert process.stderr.read() == ""  # nothing about the requests is logged


def test_a_server_for_other_machines_says_so_and_takes_any_name(run, monkeypatch):
    made = {}
    monkeypatch.setattr(listening, "is_local", lambda listener: False)
    monkeypatch.setattr(listening.uvicorn.Server, "run", lambda self, sockets: None)
    monkeypatch.setattr("fastcnn.server.app.create_app", lambda _, **options: made.update(options))
    assert "no password" in run("serve", models.folder_of("char"), "--port=0").err
    assert made["allowed_hosts"] is None


def test_a_port_that_cannot_be_used_is_named(run):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        error = run("serve", models.folder_of("char"), "--port", port, status=1).err
    assert f"cannot listen on 127.0.0.1, port {port}" in error
    assert "from 0 to 65535" in run("serve", "model", "--port=70000", status=2).err
