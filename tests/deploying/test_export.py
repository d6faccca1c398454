import dataclasses
import json
import random
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import rjieba

from fastcnn.export import vocabulary_file
from fastcnn.export.worked_examples import ids_of
from fastcnn.text.vocabulary import Corpus
from tests.classifier.sample import TEXTS
from tests.released import models

PORT = Path(__file__).parents[2] / "examples" / "onnx_tokenizer.mjs"
needs_node = pytest.mark.skipif(not shutil.which("node"), reason="needs Node.js")

# Node has the exported file and the texts, and nothing else. For the two tokenizers that are not
# in the file, a first run asks for the pieces, and a second is given their words.
ENCODE = f"""
import {{readFileSync}} from "node:fs";
import {{makeEncoder}} from "{PORT.as_uri()}";
const {{vocabulary, texts, words}} = JSON.parse(readFileSync(0, "utf-8"));
const pieces = [], known = new Map(words);
const encode = makeEncoder(vocabulary, (piece) => (pieces.push(piece), known.get(piece) ?? []));
console.log(JSON.stringify({{ids: texts.map(encode), pieces}}));
"""


def node(*arguments, stdin=None):
    done = subprocess.run(["node", *arguments], input=stdin, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def ids_in_javascript(vocabulary, texts, cut=None):
    def ask(words):
        job = json.dumps({"vocabulary": vocabulary, "texts": texts, "words": words})
        return json.loads(node("--input-type=module", "-e", ENCODE, stdin=job))

    answer = ask([])
    return (ask([(piece, cut(piece)) for piece in answer["pieces"]]) if cut else answer)["ids"]


def awkward_texts(count=150):
    """Parts of the sample among odd characters, from none to several pieces long."""
    draw, sample = random.Random(0), "".join(TEXTS)
    odd = [
        *"'’＇ \n\r\t\x85\x1c\u3000\u200b\ufeff，。；.%-_+09aZİΣẞＡ½ﬁ\u0301\u1100\u1161〇𠮷😀鿖龘"
    ]
    odd += [
        "银行股",
        "自研芯片",
        "球队",
        "重庆",
        "长大",
        "一一一",
        "3.5%",
        "The ",
        "'s",
        "哈" * 420,
    ]

    def part():
        start, kind = draw.randrange(len(sample)), draw.random()
        if kind < 0.1:
            return chr(draw.choice([draw.randrange(0x500), draw.randrange(0x4E00, 0xA000)]))
        return draw.choice(odd) if kind < 0.6 else sample[start : start + draw.randrange(12)]

    return ["".join(part() for _ in range(draw.choice([1, 3, 10, 150]))) for _ in range(count)]


def knowing_every_token(model, texts, composes):
    """The model with a vocabulary in which no wrong token can hide behind the unknown id."""
    tokenizer = dataclasses.replace(model.encoder.tokenizer, composes=composes)
    vocabulary, _ = Corpus.read(tokenizer, texts, 600, 1).vocabulary(1, 10**6, 3, 10**6)
    table = np.zeros((len(vocabulary), model.architecture["embed_dim"]), np.float32)
    return dataclasses.replace(
        model,
        encoder=vocabulary,
        max_length=600,
        architecture=model.architecture | {"vocab_size": len(vocabulary)},
        arrays={**model.arrays, "embedding.weight": table},
    )


@needs_node
@pytest.mark.parametrize(
    ("name", "composes"),
    [
        *((name, True) for name in ("char", "english", "whitespace", "pinyin", "function")),
        *((name, True) for name in ("jieba-dictionary", "rjieba")),
        ("english", False),
        *((name, None) for name in ("charcnn", "lrn-charfcn", "lrn-charcnn")),
    ],
)
def test_javascript_that_has_only_the_exported_file_finds_the_same_ids(name, composes):
    model, texts = models.load(name).fitted, awkward_texts()
    model = model if composes is None else knowing_every_token(model, texts, composes)
    vocabulary = json.loads(vocabulary_file(model))
    expected = [ids_of(model, text) for text in texts]
    texts += [test["text"] for test in vocabulary["tests"]]
    expected += [test["ids"] for test in vocabulary["tests"]]
    cut = {"function": models.cut_in_twos, "rjieba": rjieba.cut}.get(name)
    found = ids_in_javascript(vocabulary, texts, cut)
    assert [text for text, a, b in zip(texts, found, expected, strict=True) if a != b] == []
    assert max(map(len, found)) == model.max_length
    for key in re.findall(r"`([\w.]+)`", " ".join(vocabulary["steps"])):
        first, _, second = key.partition(".")
        assert second in vocabulary[first] if second else first in vocabulary


@pytest.mark.parametrize("name", ["english", "label-sets", "lrn-charfcn"])
def test_the_graph_of_a_compressed_model_passes_the_tests_that_ship_with_it(name, tmp_path):
    classifier = models.load(name).compress()
    graph, file = classifier.export(tmp_path)
    onnxruntime = pytest.importorskip("onnxruntime")
    session, tests = onnxruntime.InferenceSession(graph), json.loads(file.read_bytes())["tests"]
    for test in tests:
        logits, probabilities = session.run(None, {"ids": np.array([test["ids"] or [0]])})
        np.testing.assert_allclose(logits[0], test["logits"], atol=1e-4)
        np.testing.assert_allclose(probabilities[0], test["probabilities"], atol=1e-4)
    ranked = classifier.predict_top([test["text"] for test in tests])
    assert [set(test["labels"]) for test in tests] == [set(labels) for labels, _ in ranked]
    assert len(tests[-1]["ids"]) == classifier.fitted.max_length


@needs_node
def test_the_example_checks_an_export(tmp_path):
    file = tmp_path / "vocabulary.json"
    file.write_bytes(vocabulary_file(models.load("char").fitted))
    assert node(PORT, file) == "12 of 12 texts give the right ids\n"
