from tests.classifier.conftest import run  # noqa: F401 (a fixture)
