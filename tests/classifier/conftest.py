import io
import sys

import pytest

from fastcnn import Classifier
from fastcnn.cli import main
from tests.classifier.sample import LABELS, SMALL, TEXTS


@pytest.fixture(scope="session")
def fitted():
    return Classifier(**SMALL).fit(TEXTS, LABELS)


@pytest.fixture(scope="session")
def saved(fitted, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    fitted.save(folder)
    return folder


@pytest.fixture
def run(capsys, monkeypatch):
    def run(*arguments, stdin="", status=0):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        try:
            code = main([str(argument) for argument in arguments])
        except SystemExit as exit:
            code = exit.code
        captured = capsys.readouterr()
        assert code == status, captured.err
        return captured

    return run
