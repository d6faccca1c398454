"""Starting from an encoder or from vectors, and what that does for words never trained on."""

import json
import pickle
import socket

import huggingface_hub
import numpy as np
import pytest
import torch
from huggingface_hub import errors

import fastcnn
from fastcnn import Classifier
from fastcnn.datafiles.encoders import read_encoder
from fastcnn.text.tokenizer import Tokenizer
from fastcnn.text.vocabulary import Corpus
from fastcnn.training import textcnn
from fastcnn.training.textcnn.pretrained.encoder import encoder_vectors
from fastcnn.training.textcnn.pretrained.words import Words
from tests.classifier import encoders
from tests.classifier.encoders import PIECES, TABLE, TOPICS, WORDS
from tests.classifier.sample import same_weights, topics
from tests.classifier.test_without_torch import SLIM, python

QUICK = {"num_filters": 8, "epochs": 6, "batch_size": 16, "device": "cpu"}
pytestmark = pytest.mark.filterwarnings("ignore:Training ended")


def texts_of(parity, seed):
    """Only even words, or only odd ones."""
    texts, labels = topics(150, TOPICS, seed, telling=0.7)
    numbers = ([int(word[1:]) for word in text.split()] for text in texts)
    return [" ".join(f"w{n - n % 2 + parity}" for n in row) for row in numbers], labels


SEEN, UNSEEN = texts_of(0, seed=0), texts_of(1, seed=1)


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("used the network"))


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    encoders.save_word_pieces(folder := tmp_path_factory.mktemp("encoder"))
    return folder


@pytest.fixture(scope="module")
def vectors(tmp_path_factory):
    path = tmp_path_factory.mktemp("vectors") / "v.txt"
    lines = (f"{p} {' '.join(map(str, row / 4))}\n" for p, row in zip(PIECES, TABLE, strict=True))
    path.write_text("".join(lines), "utf-8")
    return path


@pytest.fixture(scope="module")
def model(encoder):
    return Classifier(encoder=encoder, **QUICK).fit(*SEEN)


@pytest.mark.parametrize("source", ["encoder", "vectors"])
@pytest.mark.parametrize("linear_share", [0, 0.999], ids=["filters", "linear term"])
def test_words_never_trained_on_are_understood(request, source, linear_share):
    settings = {**QUICK, source: request.getfixturevalue(source), "linear_share": linear_share}
    settings["learning_rate"] = 0.01
    assert Classifier(**settings).fit(*SEEN).score(*UNSEEN) > 0.9
    assert Classifier(**settings, max_unseen=0).fit(*SEEN).score(*UNSEEN) < 0.45


def test_an_unseen_word_keeps_its_vector_exactly(vectors):
    fitted = Classifier(vectors=vectors, **QUICK).fit(*SEEN).fitted
    row = fitted.arrays["embedding.weight"][fitted.encoder.tokens.index("w7")]
    np.testing.assert_array_equal(row, TABLE[PIECES.index("w7")] / 4)


@pytest.mark.parametrize("source", ["encoder", "vectors"])
def test_the_limits_on_unseen_words(request, source, monkeypatch):
    def unseen(texts=SEEN[0], **settings):
        classifier = Classifier(**{source: request.getfixturevalue(source)}, **QUICK, **settings)
        fitted = classifier.set_params(epochs=1).fit(texts, SEEN[1]).fitted
        assert fitted.architecture["linear"]
        return [token for token in fitted.encoder.tokens[2:] if int(token[1:]) % 2]

    assert unseen(max_unseen=3) == ["w1", "w3", "w5"]
    assert unseen(max_tokens=TOPICS * WORDS // 2 + 2) == ["w1", "w3"]
    assert unseen(max_unseen=2, stop_words=["w1"]) == ["w3", "w5"]
    assert unseen([f"{SEEN[0][0]} w3", *SEEN[0][1:]], max_unseen=2, min_count=2) == ["w1", "w5"]
    monkeypatch.setattr(textcnn, "MOST_LINEAR_WEIGHTS", TOPICS * (2 + TOPICS * WORDS // 2 + 1))
    assert unseen(pair_min_count=1000) == ["w1"]


def words_of(texts, tokenizer, max_pairs=100):
    corpus = Corpus.read(Tokenizer(tokenizer), texts, 100, workers=1)
    return Words(corpus.vocabulary(1, 100, 1, max_pairs)[0], corpus.tokens, 1000, 1000, max_pairs)


def test_which_pieces_make_which_words(tmp_path):
    pieces = ["▁", "ing", "▁Apple", "▁apple", "▁APPLE", "▁Paris", "▁walk", "▁мир", "足球", "▁!"]
    rows = encoders.save_sentence_pieces(tmp_path, dict.fromkeys(pieces, 0))
    found = encoder_vectors(tmp_path, words_of(["walking qqq"], "english"))
    assert list(found) == ["apple", "paris", "walk", "!", "walking"]
    np.testing.assert_array_equal(found["apple"], rows["▁apple"])
    np.testing.assert_allclose(found["walking"], (rows["▁walk"] + rows["ing"]) / 2)


CHINESE = {"足球": 0, "篮球": 0, "排球": 0, "地球": 1, "月球": 1, "星球": 1}


def test_a_word_of_two_characters_becomes_a_pair(tmp_path):
    """The characters' own vectors tell nothing here."""
    alone = dict.fromkeys("▁看足篮排地月星球", -1)
    encoders.save_sentence_pieces(tmp_path, alone | CHINESE)
    texts, labels = ["看足球", "看篮球", "看地球", "看月球"] * 4, [0, 0, 1, 1] * 4
    paired, plain = (
        Classifier(encoder=tmp_path, max_pairs=most, **QUICK).fit(texts, labels) for most in (99, 0)
    )
    # Two pairs are trained on for each class, and the vectors alone must place the third.
    assert paired.predict(["看排球", "看星球"]).tolist() == [0, 1]
    vocabulary = paired.fitted.encoder
    assert vocabulary.encode(["排球", "星球"], 5).ids[::2].min() >= len(vocabulary.tokens)
    assert "星" in plain.fitted.encoder.tokens and not len(plain.fitted.encoder.pairs)
    by_word = encoder_vectors(tmp_path, words_of(["看 足球"], "whitespace"))
    assert {"足球", "星球"} <= by_word.keys()


def test_a_pair_starts_at_its_words_vector(tmp_path):
    (path := tmp_path / "v.txt").write_text("足 1 0\n球 0 1\n篮 2 2\n篮球 5 7\n地球 3 3\n", "utf-8")
    fitted = Classifier(vectors=path, **QUICK).fit(["足球", "球"] * 5, [0, 1] * 5).fitted
    first, _ = fitted.encoder.encode(["篮球"], 5).ids
    assert fitted.arrays["embedding.weight"][first].tolist() == [5, 7]
    assert len(fitted.encoder.pairs) == 2  # 地 has no vector, so it starts no pair


def test_one_word_with_a_vector_says_nothing_of_the_others(vectors):
    texts, labels = [f"w0 {word}" for word in ("good", "bad")] * 20, [0, 1] * 20
    classifier = Classifier(vectors=vectors, linear_share=0.999, **QUICK).fit(texts, labels)
    assert classifier.predict([f"good w{n}" for n in range(1, 180, 2)]).tolist() == [0] * 90


@pytest.mark.parametrize(
    "layout", ["transformer", "static", "model2vec", "quantised", "sharded", "old"]
)
def test_each_layout_gives_the_table(tmp_path, layout):
    encoders.save_word_pieces(tmp_path, layout)
    found = encoder_vectors(tmp_path, words_of(["W3s w5 zebra"], "english"))
    assert not found.keys() & {"zebra", "мир", "s", "unk"}
    np.testing.assert_array_equal(found["w100"], TABLE[PIECES.index("w100")])
    np.testing.assert_allclose(found["w3s"], TABLE[[PIECES.index("w3"), -2]].mean(0))


class Planted:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_an_encoders_own_code_never_runs(tmp_path):
    encoders.save_word_pieces(tmp_path)
    mark, config = tmp_path / "ran", {"auto_map": {"AutoModel": "custom.Model"}}
    (tmp_path / "custom.py").write_text(f"open({str(mark)!r}, 'w')")
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "modules.json").write_text(json.dumps([{"path": "", "type": "custom.Model"}]))
    read_encoder(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    torch.save({encoders.BERT_TABLE: Planted(mark)}, tmp_path / "pytorch_model.bin")
    with pytest.raises(ValueError, match=r"pytorch_model\.bin of the encoder .* is unusable"):
        read_encoder(tmp_path)
    assert not mark.exists()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer.json", None, "has none of tokenizer.json"),
        ("tokenizer.json", b"{", "tokenizer.json of the encoder .* is unusable"),
        ("model.safetensors", None, "has none of model.safetensors"),
        ("model.safetensors", b"version https://git-lfs", "model.safetensors of .* is unusable"),
        ("model.safetensors", {"conv.weight": TABLE}, "no table of token embeddings"),
        ("model.safetensors", {"embeddings": TABLE[:9]}, "more tokens than rows"),
        ("model.safetensors", {"embeddings": TABLE * np.nan}, "NaN"),
    ],
)
def test_a_damaged_encoder_is_named(tmp_path, name, content, message):
    encoders.save_word_pieces(tmp_path)
    (tmp_path / name).unlink()
    if content is not None:
        save = encoders.safetensors.numpy.save
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else save(content))
    with pytest.raises(ValueError, match=message):
        Classifier(encoder=tmp_path).fit(*SEEN)


def test_settings_that_do_not_go_with_an_encoder(encoder, vectors, model):
    for settings, message in [
        ({"vectors": vectors}, "not both"),
        ({"tokenizer": "pinyin"}, "not pinyin"),
        ({"model": "charcnn"}, "does not apply to the model"),
        ({"start_from": model}, "encoder does not apply with start_from"),
    ]:
        with pytest.raises(ValueError, match=message):
            Classifier(encoder=encoder, **settings).fit(*SEEN)


def test_an_encoder_for_another_language_is_pointed_out(encoder):
    with pytest.warns(UserWarning, match="knows only 20% of the text"):
        Classifier(encoder=encoder, tokenizer="english", **QUICK).fit(
            ["w1 球队夺冠", "w70 股价上涨"] * 5, [0, 1] * 5
        )


@pytest.mark.parametrize("path", ["./models/mini", "/no/such", "mini", "a/b/c", "模型/小"])
def test_a_mistyped_folder_is_not_asked_of_the_hub(path):
    with pytest.raises(ValueError, match="neither a folder nor a name"):
        read_encoder(path)


def test_a_name_is_fetched_from_the_hub(monkeypatch, encoder, model):
    asked = []

    def download(name, file, local_files_only):
        asked.append((name, file))
        return encoder / file

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert same_weights(Classifier(encoder="some/name", **QUICK).fit(*SEEN), model)
    assert asked == [("some/name", "tokenizer.json"), ("some/name", "model.safetensors")]


def test_a_name_that_was_fetched_before_needs_no_network(monkeypatch, tmp_path):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    cached, commit = tmp_path / "models--some--name", "a" * 40
    encoders.save_word_pieces(cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(commit)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", None)
    np.testing.assert_array_equal(read_encoder("some/name")[1], TABLE)


def test_a_hub_out_of_reach_is_tried_once(monkeypatch):
    tries = []

    def download(name, file, local_files_only):
        tries.append(not local_files_only)
        raise errors.LocalEntryNotFoundError("not cached" if local_files_only else "no connection")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(OSError, match=r"some/name is no folder, and could not .* no connection"):
        read_encoder("some/name")
    assert sum(tries) == 1


def test_the_model_needs_neither_torch_nor_the_encoder(encoder, model, tmp_path):
    script = f"""
del sys.modules["scipy"]
import fastcnn
classifier = fastcnn.Classifier(encoder=sys.argv[1], **{QUICK}).fit(*{SEEN})
classifier.save(sys.argv[2])
"""
    python(f"{SLIM}import warnings; warnings.simplefilter('ignore')\n{script}", encoder, tmp_path)
    assert same_weights(fastcnn.load(tmp_path), model)
    assert encoder.name not in (tmp_path / "model.json").read_text("utf-8")
    script = "import fastcnn; print(fastcnn.load(sys.argv[1]).predict(['w61 w63']))"
    gone = "sys.modules['tokenizers'] = sys.modules['huggingface_hub'] = None\n"
    assert python(SLIM + gone + script, tmp_path) == "[1]\n"


def test_it_is_explained_compressed_continued_and_exported_like_any_other(model, tmp_path):
    texts, logits = UNSEEN[0], model.predict_logits(UNSEEN[0])
    for explanation, row in zip(model.explain(texts[:10]), logits, strict=False):
        total = explanation.bias + sum(phrase.contribution for phrase in explanation.phrases)
        assert total == pytest.approx(row.max(), abs=1e-4)
    assert pickle.loads(pickle.dumps(model.compress())).score(*UNSEEN) > 0.9

    new_texts, new_labels = [*SEEN[0][:30], *["kiwi plum"] * 10], [*SEEN[1][:30], *[3] * 10]
    continued = Classifier(start_from=model).fit(new_texts, new_labels)
    assert continued.score(*UNSEEN) > 0.9 and continued.predict(["plum kiwi"]) == [3]

    session = pytest.importorskip("onnxruntime").InferenceSession(model.export(tmp_path)[0])
    fitted = model.fitted
    ids = fitted.encoder.encode(texts, fitted.max_length).padded(fitted.max_length, fitted.margin)
    found = session.run(None, {session.get_inputs()[0].name: ids.astype(np.int64)})[0]
    np.testing.assert_allclose(found, logits, atol=1e-4)


@pytest.mark.parametrize(
    "settings",
    [{"embedding": "frozen"}, {"embedding": "two-channel"}, {"preset": "kim", "epochs": 20}],
    ids=str,
)
def test_other_recipes_take_an_encoder(encoder, settings):
    assert Classifier(encoder=encoder, **QUICK | settings).fit(*SEEN).score(*UNSEEN) > 0.8


def test_the_command(run, encoder, tmp_path):
    for name, (texts, labels) in {"train": SEEN, "test": UNSEEN}.items():
        rows = (f"{text}\t{label}\n" for text, label in zip(texts, labels, strict=True))
        (tmp_path / f"{name}.tsv").write_text("".join(["text\tlabel\n", *rows]))
    said = run("train", tmp_path, "--out", tmp_path / "model", "--encoder", encoder, "--epochs", 4)
    assert "covering 100.0% of the text, and for 90 unseen words" in said.err
    report = run("evaluate", tmp_path / "model", tmp_path / "test.tsv", "--json")
    assert json.loads(report.out)["accuracy"] > 0.9


def test_several_labels_to_a_text(encoder):
    def in_twos(texts, labels):
        rows = range(len(texts) - 1)
        return [f"{texts[n]} {texts[n + 1]}" for n in rows], [labels[n : n + 2] for n in rows]

    classifier = Classifier(encoder=encoder, **QUICK).fit(*in_twos(*SEEN))
    assert classifier.score(*in_twos(*UNSEEN)) > 0.7


def test_a_run_is_not_resumed_with_other_vectors(vectors, tmp_path):
    other, state = tmp_path / "other.txt", tmp_path / "state.safetensors"
    other.write_text(vectors.read_text("utf-8").replace(" -", " "), "utf-8")
    Classifier(vectors=vectors, **QUICK).fit(*SEEN, checkpoint=state)
    with pytest.raises(ValueError, match="other data or settings"):
        Classifier(vectors=other, **QUICK).fit(*SEEN, checkpoint=state, resume=True)


def test_vectors_are_tuned_more_where_each_token_is_used_often(encoder, model):
    often = Classifier(encoder=encoder, **QUICK).fit([f"{text} " * 4 for text in SEEN[0]], SEEN[1])
    rates = (one.fitted.settings["embedding_learning_rate"] for one in (model, often))
    assert next(rates) < 0.02 < next(rates)


def test_the_letters_of_another_alphabet_give_no_vector(tmp_path):
    encoders.save_sentence_pieces(tmp_path, dict.fromkeys([*"▁спорт", "▁мир", "ный"], 0))
    found = encoder_vectors(tmp_path, words_of(["спорт мирный"], "english"))
    assert "мирный" in found and "спорт" not in found


def test_an_unfinished_run_is_not_told_to_move_its_vectors_more(encoder):
    with pytest.warns(UserWarning, match="Training ended") as caught:
        Classifier(encoder=encoder, **QUICK | {"epochs": 2}).fit(*SEEN)
    assert "embedding_learning_rate" not in str(caught[0].message)


def test_max_unseen_needs_a_source():
    with pytest.raises(ValueError, match="max_unseen=5 needs pretrained"):
        Classifier(max_unseen=5).fit(*SEEN)
