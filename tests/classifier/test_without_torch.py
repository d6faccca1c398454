"""What a slim install must do: these processes find no package but numpy and safetensors."""

import subprocess
import sys

import pytest

from tests.classifier.sample import SAMPLE

SLIM = """
import sys
for name in ("torch", "triton", "tqdm", "jieba", "pypinyin", "python_calamine"):
    sys.modules[name] = None
"""


def python(code, *arguments):
    command = [sys.executable, "-W", "error", "-c", code, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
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


@pytest.mark.parametrize(
    ("code", "purpose"),
    [
        ("fastcnn.TextCNN", "fastcnn.TextCNN"),
        ("fastcnn.Classifier().fit(['a', 'b'], [0, 1])", "training"),
        ("fastcnn.load(sys.argv[1]).fitted.network", "fitted.network"),
        ("fastcnn.load(sys.argv[1], device='cuda')", "the device 'cuda'"),
    ],
)
def test_what_needs_torch_says_so(saved, code, purpose):
    script = f"import fastcnn\ntry: {code}\nexcept ImportError as error: print(error)"
    expected = f"{purpose} needs torch, which is not installed: pip install torch\n"
    assert python(SLIM + script, saved) == expected
