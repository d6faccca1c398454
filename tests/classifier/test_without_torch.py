"""What a slim install must do: these processes find no package but numpy and safetensors."""

import os
import subprocess
import sys

import pytest

from tests.classifier.sample import SAMPLE
from tests.released import models as released

SLIM = """
import sys
for name in ("torch", "triton", "tqdm", "jieba", "pypinyin", "python_calamine", "scipy"):
    sys.modules[name] = None
"""


def python(code, *arguments):
    command = [sys.executable, "-W", "error", "-c", code, *map(str, arguments)]
    # Without a thread count, so that the runtime finds its own.
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    done = subprocess.run(command, capture_output=True, encoding="utf-8", env=environment)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    return done.stdout


USE = """
import pickle, sys
import fastcnn
from fastcnn.cli import main

folder, data = sys.argv[1:]
classifier = pickle.loads(pickle.dumps(fastcnn.load(folder)))
print(classifier.predict(["球队夺冠"]), classifier.predict_proba(["a", "b"]).round(4))
print(classifier.explain(["garlic soup"])[0].label, classifier.score(["garlic soup"], ["food"]))
for command in ("predict", "explain", "evaluate"):
    assert main([command, folder, data]) == 0
for option in ("--help", "--version"):
    try:
        main([option])
    except SystemExit as exit:
        assert exit.code == 0
assert not sys.modules.get("torch")
"""


def test_a_model_is_used_without_importing_torch(saved):
    assert python(USE, saved, SAMPLE) == python(SLIM + USE, saved, SAMPLE)


@pytest.mark.parametrize(("name", "package"), [("jieba", "jieba"), ("pinyin", "pypinyin")])
def test_a_segmenter_needs_only_its_own_package(name, package):
    script = """
import fastcnn
try:
    fastcnn.load(sys.argv[1])
except ImportError as error:
    print(error)
del sys.modules[sys.argv[2]]
print(fastcnn.load(sys.argv[1]).predict(sys.argv[3:]).tolist())
"""
    found = python(SLIM + script, released.folder_of(name), package, *released.TEXTS).splitlines()
    assert found[0].endswith(f"pip install {package}")
    assert found[1] == str(released.expected(name)["labels"])


def test_one_text_waits_for_no_import_that_it_does_not_use(saved):
    script = "import sys; from fastcnn.cli import main; main(sys.argv[1:]); print(*sys.modules)"
    loaded = python(script, "predict", saved, "--text", "soup").split()
    assert "fastcnn._runtime" in loaded
    slow = {"fastcnn.datafiles.reader", "fastcnn.cli.train", "multiprocessing", "zipfile"}
    assert not slow.intersection(loaded)


def test_a_program_may_end_while_daemon_threads_predict(saved):
    script = """
import sys, threading
import fastcnn

classifier, running = fastcnn.load(sys.argv[1]), threading.Barrier(4)
def predict():
    classifier.predict(["soup"])
    running.wait()
    while True:
        classifier.predict(["soup"] * 100)
for _ in range(3):
    threading.Thread(target=predict, daemon=True).start()
running.wait()
print(len(classifier.predict(["soup"] * 5000)))
"""
    assert python(script, saved) == "5000\n"


@pytest.mark.parametrize(
    ("code", "purpose"),
    [
        ("fastcnn.TextCNN", "fastcnn.TextCNN"),
        (
            "del sys.modules['scipy']; fastcnn.Classifier('kim').fit(['a', 'b'], [0, 1])",
            "this training",
        ),
        ("fastcnn.load(sys.argv[1]).fitted.network", "fitted.network"),
        ("fastcnn.load(sys.argv[1], device='cuda')", "the device 'cuda'"),
    ],
)
def test_what_needs_torch_says_so(saved, code, purpose):
    script = f"import fastcnn\ntry: {code}\nexcept ImportError as error: print(error)"
    expected = f"{purpose} needs torch, which is not installed: pip install torch\n"
    assert python(SLIM + script, saved) == expected
