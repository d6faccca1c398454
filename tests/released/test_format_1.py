import json

import numpy as np
import pytest

from fastcnn.cli import main
from tests.released import models


def assert_same_answers(classifier, expected):
    found = models.answers(classifier, explains=bool(expected["explanations"]))
    assert found["classes"] == expected["classes"]
    assert found["labels"] == expected["labels"]
    for scores in ("logits", "probabilities"):
        np.testing.assert_allclose(found[scores], expected[scores], rtol=1e-5, atol=1e-5)
    for ours, theirs in zip(found["explanations"], expected["explanations"], strict=True):
        assert ours["label"] == theirs["label"]
        assert ours["bias"] == pytest.approx(theirs["bias"], abs=1e-5)
        assert ours["phrases"] == pytest.approx(theirs["phrases"], abs=1e-5)


@pytest.mark.parametrize("name", models.NAMES)
def test_a_released_model_answers_as_it_did_and_again_once_saved(name, tmp_path):
    classifier, expected = models.load(name), models.expected(name)
    classifier.save(tmp_path)
    assert_same_answers(classifier, expected)
    assert_same_answers(models.load(name, tmp_path), expected)


def test_a_released_model_still_knows_its_training_files_columns_and_classes(capsys):
    folder = models.folder_of("from-file")
    assert main(["evaluate", str(folder), str(folder / "test.csv"), "--json"]) == 0
    found, expected = json.loads(capsys.readouterr().out), (folder / "report.json").read_text()
    assert json.loads(expected).items() <= found.items()
