"""The commands on users' own files and folders: columns remembered and kept, and nothing lost."""

import json
import shutil
import tracemalloc
import unicodedata

import pytest

import fastcnn
from fastcnn import Classifier
from fastcnn.cli import workspace
from fastcnn.runtime import model as model_module
from fastcnn.training.trainer import Trainer
from tests.classifier.sample import LABELS, OPTIONS, SAMPLE, SMALL, TEXTS, rows_of
from tests.datafiles.test_cases import CASES, REVIEWS

QUICK = [*OPTIONS, "--epochs=2", "--quiet"]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_the_text_column_is_remembered(run, tmp_path):
    folder = CASES / "01-text-column-forgotten"
    run("train", folder / "train.csv", "--text-column", "review_text", "--out", tmp_path, *OPTIONS)
    found = rows_of(run("predict", tmp_path, folder / "new.csv").out)
    assert [(row["text"], row["label"]) for row in found] == REVIEWS[:6]
    assert "text in column review_text," in run("evaluate", tmp_path, folder / "reordered.csv").err


@pytest.mark.parametrize(
    "content", [None, "id,text,label\n1,some text,?\n", "some text\nmore text\n", '{"text": "a"}']
)
def test_an_unlabelled_test_file_is_skipped_by_train_and_refused_by_evaluate(
    run, tmp_path, content
):
    data, model = shutil.copytree(CASES / "06-unlabelled-test", tmp_path / "data"), tmp_path / "out"
    if content:
        (data / "test.csv").unlink()
        (data / "test.txt").write_text(content)
    trained = run("train", data, "--out", model, *QUICK, "--label-column", "label")
    assert "not used as a test file" in trained.err
    assert not trained.out
    assert "labels" in run("evaluate", model, data, status=1).err


def test_an_unclear_file_shows_its_columns_and_leaves_no_folder(run, tmp_path):
    failed = run("train", CASES / "05-flags-beat-label.csv", "--out", tmp_path / "a/b", status=1)
    assert "\n  --label-column rating\n" in failed.err
    assert not list(tmp_path.iterdir())


def test_folders_of_classes(run, tmp_path):
    run("train", CASES / "18-file-per-class", "--out", tmp_path, *OPTIONS)
    assert "on 6 rows" in run("evaluate", tmp_path, CASES / "18-folder-per-class").out
    found = rows_of(run("predict", tmp_path, CASES / "18-folder-per-class", "--keep", "file").out)
    assert found[0]["file"] == "neg/0.txt"


def test_a_json_array_in_a_pipe_is_not_labelled_line_by_line(run, saved):
    array = (CASES / "13-array.json").read_text()
    assert "--format json" in run("predict", saved, stdin=array, status=1).err
    assert len(rows_of(run("predict", saved, "--format", "json", stdin=array).out)) == 20


def test_a_lone_header_in_plain_lines_is_pointed_out(run, tmp_path):
    run("train", CASES / "20-suffix-label-name.csv", "--out", tmp_path / "model", *QUICK)
    (name,) = fastcnn.load(tmp_path / "model").fitted.source.layout.text_columns
    lines = [name, "fine, thanks", "well, well", "no comma"]
    (path := tmp_path / "new.txt").write_text("\n".join(lines))
    plain = run("predict", tmp_path / "model", path)
    assert [row["text"] for row in rows_of(plain.out)] == lines and "pass --header" in plain.err
    told = run("predict", tmp_path / "model", path, "--header")
    assert [row["text"] for row in rows_of(told.out)] == lines[1:]


def test_kept_columns(run, saved, tmp_path):
    path = tmp_path / "a.csv"
    path.write_text(f'id,text,label,=note\n007,{TEXTS[0]},food,=1+1\n8,,,"a, b"\n', "utf-8")
    first, second = rows_of(run("predict", saved, path, "--keep", "id", "--keep", "3").out)
    assert list(first) == ["id", "input_label", "text", "label", "probability"]
    assert [first[name] for name in ("id", "input_label", "label")] == ["007", "food", "sports"]
    assert (second["id"], second["text"]) == ("8", "")
    every = rows_of(
        run("predict", saved, "--keep-all", "--format=table", stdin=path.read_text("utf-8")).out
    )
    assert [row["'=note"] for row in every] == ["'=1+1", "a, b"]
    assert "no column 'key'" in run("predict", saved, path, "--keep", "key", status=1).err
    assert "needs a data file" in run("predict", saved, "--text=a", "--keep-all", status=1).err


def test_kept_json_values_keep_their_types(run, saved, tmp_path):
    rows = [{"id": n, "meta": {"tags": [n]}, "text": text} for n, text in enumerate(TEXTS * 4)]
    del rows[1]["meta"]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    output = run("predict", saved, tmp_path / "a.jsonl", "--keep-all", "--output-format=jsonl").out
    for row, line in zip(rows, output.splitlines(), strict=True):
        assert json.loads(line).items() >= {"meta": None, **row}.items()


def test_decomposed_text_and_labels_are_the_composed_ones(run, tmp_path):
    def with_accents(name, form):
        text = (CASES / "12-decomposed" / name).read_text("utf-8").replace("neg", "négatif")
        (tmp_path / name).write_text(unicodedata.normalize(form, text), "utf-8")
        return tmp_path / name

    run("train", with_accents("train.tsv", "NFC"), "--out", tmp_path / "model", *OPTIONS)
    assert (
        "accuracy 100.00%"
        in run("evaluate", tmp_path / "model", with_accents("test.tsv", "NFD")).out
    )


def test_training_and_evaluation_say_how_many_texts_are_cut(run, tmp_path):
    tokenizer = Classifier(**SMALL).fit(TEXTS, LABELS).fitted.encoder.tokenizer
    count = sum(len(tokenizer(text)) > 9 for text in TEXTS)
    assert 0 < count < len(TEXTS)
    trained = run("train", SAMPLE, "--out", tmp_path, *QUICK, "--max-length", 9)
    assert f"{count} of 160 texts are longer than max_length (9)" in trained.err
    assert f"{count} texts are longer" in run("evaluate", tmp_path, SAMPLE).out
    assert json.loads(run("evaluate", tmp_path, SAMPLE, "--json").out)["cut_texts"] == count


def test_dictionary_entries_that_jieba_cannot_match_are_named(run, tmp_path):
    words = ("--tokenizer=jieba", "--user-dictionary", CASES / "22-user-dictionary.txt")
    message = run("train", SAMPLE, "--out", tmp_path, *QUICK, *words).err
    assert "3 of the dictionary's entries: 'Star Bank认证', '*ST海风', '安娜·林'" in message


def test_labels_that_never_repeat_or_never_differ_are_refused(run, tmp_path):
    for message, label in [("160 different labels", str), ("the same labels", lambda n: "a|b")]:
        rows = "".join(f"{text}\t{label(n)}\n" for n, text in enumerate(TEXTS))
        (tmp_path / "a.tsv").write_text(f"text\tlabel\n{rows}", "utf-8")
        arguments = (tmp_path / "a.tsv", "--out", tmp_path / "out", "--label-separator=|")
        options = arguments if "same" in message else arguments[:3]
        assert message in run("train", *options, status=1).err


def test_memory_does_not_grow_with_rows_times_classes(run, tmp_path, monkeypatch):
    classes = 2000
    texts = [f"word{n % classes} text" for n in range(2 * classes)]
    Classifier(**{**SMALL, "epochs": 1, "batch_size": 512, "linear_share": 0}).fit(
        texts, [n % classes for n in range(2 * classes)]
    ).save(tmp_path)
    monkeypatch.setattr(model_module, "_LOGITS_PER_BATCH", 100 * classes)
    tracemalloc.start()
    output = run("predict", tmp_path, stdin="\n".join(texts)).out
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(rows_of(output)) == len(texts)
    assert peak < len(texts) * classes  # a quarter of all the logits' bytes


class TestTheOutputFolder:
    def test_may_be_the_datas_folder_twice(self, run, tmp_path):
        shutil.copy(SAMPLE, tmp_path / "reviews.tsv")
        for _ in range(2):
            run("train", tmp_path, "--out", tmp_path, "--overwrite", *QUICK)
        assert len(contents(tmp_path)) == 3

    @pytest.mark.parametrize("flag", [[], ["--overwrite"], ["--resume"]], ids=str)
    def test_keeps_someone_elses_checkpoint(self, run, saved, tmp_path, flag):
        shutil.copy(next(saved.glob("weights-*")), tmp_path / "checkpoint.safetensors")
        before = contents(tmp_path)
        assert "not fastcnn's" in run("train", SAMPLE, "--out", tmp_path, *flag, status=1).err
        with pytest.raises(ValueError, match="not fastcnn's"):
            Classifier(**SMALL).fit(TEXTS, LABELS, checkpoint=tmp_path / "checkpoint.safetensors")
        assert contents(tmp_path) == before

    @pytest.mark.parametrize("flag", ["--resume", "--overwrite"])
    def test_keeps_an_interrupted_run_until_told(self, run, tmp_path, monkeypatch, flag):
        def interrupt(*_):
            raise KeyboardInterrupt

        with monkeypatch.context() as patch:
            patch.setattr(Trainer, "_keep_best", interrupt)
            run("train", SAMPLE, "--out", tmp_path, *QUICK, status=130)
        before = contents(tmp_path)
        assert list(before) == ["checkpoint.safetensors"]
        assert "--resume" in run("train", SAMPLE, "--out", tmp_path, *QUICK, status=1).err
        assert contents(tmp_path) == before
        run("train", SAMPLE, "--out", tmp_path, *QUICK, flag)
        assert "checkpoint.safetensors" not in contents(tmp_path)

    def test_is_one_runs_at_a_time(self, run, tmp_path):
        with workspace.Workspace(tmp_path, overwrite=False, resume=False).claimed():
            failed = run("train", SAMPLE, "--out", tmp_path, *QUICK, status=1)
        assert "another run is training" in failed.err
        run("train", SAMPLE, "--out", tmp_path, *QUICK)

    def test_keeps_both_if_a_model_is_saved_there_meanwhile(
        self, run, fitted, tmp_path, monkeypatch
    ):
        monkeypatch.setattr(Trainer, "_keep_best", lambda _: fitted.save(tmp_path))
        failed = run("train", SAMPLE, "--out", tmp_path, *QUICK, status=1)
        (spare,) = tmp_path.glob("model-*")
        assert f"the new model is in {spare}" in failed.err
        assert (fastcnn.load(tmp_path).epochs, fastcnn.load(spare).epochs) == (8, 2)


def test_export_keeps_someone_elses_files(run, saved, tmp_path):
    (tmp_path / "vocabulary.json").write_text('{"mine": 1}')
    assert "not fastcnn's" in run("export", saved, "--out", tmp_path, status=1).err
    assert contents(tmp_path) == {"vocabulary.json": b'{"mine": 1}'}
