import pytest

from fastcnn import Classifier
from tests.classifier.sample import LABELS, SMALL, TEXTS


@pytest.fixture(scope="session")
def fitted():
    return Classifier(**SMALL).fit(TEXTS, LABELS)


@pytest.fixture(scope="session")
def saved(fitted, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    fitted.save(folder)
    return folder
