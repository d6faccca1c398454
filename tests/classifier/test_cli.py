import json
import re
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest
import torch

import fastcnn
from fastcnn.backends import cpu
from fastcnn.cli import _COMMANDS, comparison, inputs, main
from fastcnn.datafiles import lines as files
from fastcnn.training import plots
from fastcnn.training.recipe import SETTINGS
from tests.classifier.sample import LABELS, OPTIONS, SAMPLE, TEXTS, rows_of

CLASSES = ["体育", "财经", "科技", "$美食$"]


def test_a_folder_from_training_to_pictures(run, tmp_path):
    data, model = tmp_path / "data", tmp_path / "model"
    data.mkdir()
    lines = [f"{text}\t{row % 4}\n" for row, text in enumerate(TEXTS)]
    parts = {"train": [*lines, "\t0\n"], "dev": lines[:1], "test": lines[:3]}
    for name, part in {**parts, "class": [f"{name}\n" for name in CLASSES]}.items():
        (data / f"{name}.txt").write_text("".join(part), "utf-8")
    trained = run("train", data, "--out", model, *OPTIONS)
    assert "separated by '\\t', text in column 1, label in column 2" in trained.err
    assert "Left out 1 training rows with empty text" in trained.err
    assert "Test: accuracy 100.00%" in trained.out
    assert not (model / "checkpoint.safetensors").exists()

    report = json.loads(run("evaluate", model, data, "--json", "--plots", tmp_path / "png").out)
    supports = {row["label"]: row["support"] for row in report["classes"]}
    assert supports == dict(zip(CLASSES, [1, 1, 1, 0], strict=True))
    for name in ("confusion.png", "curves.png"):
        assert (tmp_path / "png" / name).read_bytes().startswith(b"\x89PNG")

    predicted = rows_of(run("predict", model, data / "test.txt").out)
    assert [row["text"] for row in predicted] == TEXTS[:3]  # without the label's column
    assert [row["label"] for row in predicted] == CLASSES[:3]


def test_chinese_labels_are_spelled_out_where_no_font_has_them(monkeypatch):
    monkeypatch.setattr(plots.font_manager, "findSystemFonts", list)
    assert plots.legible(["体育", "IT"])[0] == ["tiyu", "IT"]
    with pytest.raises(ValueError, match="not a font file"):
        plots.legible(["体育"], SAMPLE)


def test_predict_gives_one_row_for_each_line(run, saved, fitted, tmp_path):
    texts = [TEXTS[0], "", 'a\u2028b, "c"', "  ", TEXTS[-1], ""]
    lines = "".join(f"{text}\n" for text in texts)
    (tmp_path / "new.txt").write_text(lines, "utf-8")
    output = run("predict", saved, stdin=lines).out
    assert run("predict", saved, tmp_path / "new.txt").out == output
    assert [row["text"] for row in rows_of(output)] == texts
    assert [row["label"] for row in rows_of(output)] == list(fitted.predict(texts))

    output = run("predict", saved, "--top-k", 9, "--output-format", "jsonl", stdin=lines).out
    for line, expected in zip(output.splitlines(), fitted.predict_proba(texts), strict=True):
        assert json.loads(line)["probabilities"] == pytest.approx(sorted(expected)[::-1], abs=1e-6)
    assert (
        list(rows_of(run("predict", saved, "--top-k", 2, "--text", "a").out)[0])[-1]
        == "probability_2"
    )


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'id,text\n1,"one, two"\n2,\n3,three\n'),
        ("a.csv", 'text\n"one, two"\n""\nthree\n'),
        ("a.csv", "text\none, two\n\nthree\n"),
        ("a.tsv", "Text\none, two\n\nthree\n"),
        ("a.csv", 'id,text\n1,"one, two"\n2,\n3,three\nTotal,\n'),
        ("a.jsonl", '{"text": "one, two"}\n{"text": null}\n{"text": "three"}\n'),
    ],
)
def test_predict_reads_tables_without_labels(run, saved, tmp_path, name, content):
    (tmp_path / name).write_text(content)
    found = rows_of(run("predict", saved, tmp_path / name).out)
    assert [row["text"] for row in found] == ["one, two", "", "three"]


@pytest.mark.parametrize("text", ["food prices rise", "food, glorious food"])
def test_a_line_that_starts_like_a_label_is_still_a_text(run, saved, tmp_path, text):
    (tmp_path / "new.txt").write_text(text)
    assert [row["text"] for row in rows_of(run("predict", saved, tmp_path / "new.txt").out)] == [
        text
    ]


def test_the_test_file_may_be_a_pipe_or_alone_in_its_folder(run, tmp_path):
    out = ("--out", tmp_path / "model", *OPTIONS)
    trained = run("train", SAMPLE, "--test", "-", *out, stdin=SAMPLE.read_text("utf-8"))
    shutil.copy(SAMPLE, tmp_path / "test.tsv")
    assert trained.out == f"Test: {run('evaluate', tmp_path / 'model', tmp_path).out}"


def test_predict_keeps_the_lines_of_a_quoted_cell_together(run, saved, tmp_path):
    (tmp_path / "a.tsv").write_text("id\ttext\n" + '1\t"one\ntwo\nthree\nfour\nfive"\n' * 3)
    found = rows_of(run("predict", saved, tmp_path / "a.tsv").out)
    assert [row["text"] for row in found] == ["one\ntwo\nthree\nfour\nfive"] * 3


def test_formulas_and_terminal_codes_stay_text(run, saved):
    texts = ["=1+1", "+cmd", "@SUM(A1)", " -2+3", "-1"]
    found = rows_of(run("predict", saved, stdin="\n".join(texts)).out)
    assert [row["text"] for row in found] == ["'=1+1", "'+cmd", "'@SUM(A1)", "' -2+3", "-1"]
    for text, cell in [("\u3000=1", "'\u3000=1"), ("a\rb", "a b"), ("a\0b", "a b")]:
        found = rows_of(run("predict", saved, "--text", "plain", "--text", text).out)
        assert [row["text"] for row in found] == ["plain", cell]
    assert "\x1b" not in run("explain", saved, "--text", "\x1b[2J<b>球队</b>").out


def test_several_labels_from_a_file(run, tmp_path):
    rows = zip(TEXTS, LABELS, strict=True)
    data = tmp_path / "data.tsv"
    data.write_text(
        "".join(f"{a}\t{b},{'en' if a.isascii() else 'zh'}\n" for a, b in rows), "utf-8"
    )
    run("train", data, "--out", tmp_path / "model", *OPTIONS, "--epochs=15", "--quiet")
    (row,) = rows_of(run("predict", tmp_path / "model", "--text", TEXTS[0]).out)
    assert set(row["labels"].split("|")) == {"sports", "zh"}
    assert "micro F1" in run("evaluate", tmp_path / "model", data, "--plots", tmp_path).out
    assert (tmp_path / "f1.png").exists()


def test_explain_prints_terms_that_add_up(run, saved):
    output = run("explain", saved, "--text", TEXTS[0], "--top", 3).out
    *terms, logit = map(float, re.findall(r"^ +([-+]\d+\.\d+)", output, re.MULTILINE))
    assert len(terms) == 5
    assert sum(terms) == pytest.approx(logit, abs=0.005)
    found = json.loads(run("explain", saved, "--json", "--label", "food", stdin=TEXTS[0]).out)
    assert found["label"] == "food"


@pytest.mark.parametrize("command", ["predict", "evaluate"])
def test_memory_does_not_grow_with_the_file(saved, tmp_path, monkeypatch, command):
    monkeypatch.setattr(inputs, "_ROWS_PER_CHUNK", 200)
    monkeypatch.setattr(files, "_CHUNK", 8192)
    peaks = []
    with open(tmp_path / "out", "w", encoding="utf-8") as output:
        monkeypatch.setattr(sys, "stdout", output)
        for copies in (6, 60):
            (tmp_path / "big.tsv").write_bytes(SAMPLE.read_bytes() * copies)
            tracemalloc.start()
            assert main([command, str(saved), str(tmp_path / "big.tsv")]) == 0
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
    assert peaks[1] < 1.3 * peaks[0]


def test_a_pipe_is_answered_line_by_line_and_may_close_early(saved):
    command = [sys.executable, "-m", "fastcnn", "predict", saved, "--output-format=jsonl"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, bufsize=0, **pipes) as process:
        process.stdin.write(f"{TEXTS[0]}\n".encode())
        assert json.loads(process.stdout.readline())["label"] == "sports"
        process.stdout.close()
        process.stdin.write(b"more\n")
        process.stdin.close()
        assert (process.wait(), process.stderr.read()) == (141, b"")


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("train DATA --out MODEL", 1, "--overwrite"),
        ("train DATA --out MODEL --resume", 1, "--overwrite"),
        ("train missing.txt --out MODEL --overwrite", 1, "missing.txt: No such file"),
        ("train one.tsv --out MODEL --overwrite --quiet", 1, "at least two classes"),
        ("train gbk.tsv --out MODEL --overwrite", 1, "--encoding"),
        ("train DATA --out MODEL --overwrite --encoding hex", 1, "unknown text encoding"),
        ("train DATA --out MODEL --overwrite --epochs 0", 1, "epochs must be"),
        ("train DATA --out MODEL --overwrite --epochs many", 2, "--epochs"),
        ("train DATA --out MODEL --overwrite --quiet --class-weight no=2", 1, "'no'"),
        ("train DATA --out MODEL --overwrite --quiet --num-filters 4,4", 1, "num_filters"),
        (
            "train DATA --out MODEL --overwrite --quiet --epochs 1 --learning-rate 1e30",
            1,
            "diverged",
        ),
        ("train DATA --out MODEL --overwrite --kernel-sizes 2,x", 2, "whole number"),
        ("train DATA --out MODEL --overwrite --quiet --stop-words gbk.tsv", 1, "as UTF-8"),
        ("train DATA --out MODEL --overwrite --quiet --tokenizer builtins:len", 1, "of strings"),
        ("train DATA --out one.tsv", 1, "is a file"),
        ("train DATA --out one.tsv/model", 1, "Not a directory"),
        ("predict .", 1, "not a fastcnn model"),
        ("predict MODEL missing.txt", 1, "missing.txt"),
        ("predict MODEL gbk.tsv", 1, "--encoding"),
        ("predict MODEL --top-k 0", 2, "--top-k"),
        ("evaluate MODEL DATA --label-column topic", 1, "no column 'topic'"),
        ("evaluate MODEL DATA --font a.ttf", 1, "--plots"),
        ("explain MODEL --text a --label travel", 1, "no label 'travel'"),
        ("export MODEL --out one.tsv", 1, "one.tsv"),
        ("", 2, "COMMAND"),
    ],
)
def test_a_mistake_gives_one_line_and_spares_the_model(
    run, saved, tmp_path, monkeypatch, arguments, status, message
):
    monkeypatch.chdir(tmp_path)
    model = Path(shutil.copytree(saved, "MODEL"))
    shutil.copy(SAMPLE, "DATA")
    Path("one.tsv").write_text("a\tsome text\na\tmore text\n")
    Path("gbk.tsv").write_text("体育\t球队夺冠\n", "gbk")
    before = {path.name: path.read_bytes() for path in model.iterdir()}
    failed = run(*arguments.split(), status=status)
    assert (failed.out, failed.err.count("\n")) == ("", 1)
    assert message in failed.err
    assert {path.name: path.read_bytes() for path in model.iterdir()} == before


def test_info(run):
    output = run("info").out
    assert fastcnn.__version__ in output
    assert all(status in output for status in fastcnn.backends.describe().values())


def test_demo(run, monkeypatch):
    monkeypatch.setattr(comparison, "_ROUNDS", 1)
    output = run("demo").out
    labels = re.findall(r"^  (\w+) +\d+%", output, re.MULTILINE)
    assert labels == ["sports", "finance", "food", "technology"]
    devices = 1 + torch.cuda.is_available()
    assert len(re.findall(r"ms +[\d.]+x", output)) == 3 * devices
    assert output.count("The results agree") == devices


def test_demo_fails_on_wrong_gradients(monkeypatch, capsys):
    backward = cpu.conv_pool_backward
    monkeypatch.setattr(cpu, "conv_pool_backward", lambda x, grad, *a: backward(x, 2 * grad, *a))
    batches = list(torch.randint(9, (2, 4, 8)))
    assert not comparison.compare((9, 4, 3), batches, torch.device("cpu"))
    assert "DO NOT AGREE" in capsys.readouterr().out


def test_every_setting_is_in_the_help_and_the_manual(run):
    manual = (Path(__file__).parents[2] / "docs" / "classifier.md").read_text("utf-8")
    usage = run("train", "--help").out
    for name in SETTINGS:
        assert f"--{name.replace('_', '-')}" in usage
        assert f"`{name}`" in manual


def test_the_manual_and_the_commands_have_the_same_options(run):
    def options(text):
        return set(re.findall(r"--[a-z][-a-z]*[a-z]", text))

    commands = (*_COMMANDS, "")
    real = options(" ".join(run(*command.split(), "--help").out for command in commands))
    manual, deploying = (
        options((Path(__file__).parents[2] / "docs" / name).read_text("utf-8"))
        for name in ("cli.md", "deploying.md")
    )
    settings = {f"--{name.replace('_', '-')}" for name in SETTINGS}
    assert real <= manual | deploying | settings
    assert manual <= real | {"--nproc-per-node"}  # torchrun's
