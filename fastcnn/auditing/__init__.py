"""Finding what is wrong with a labelled data set."""

import numbers
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from fastcnn.auditing import copies
from fastcnn.auditing.ranking import likeliest_errors_first
from fastcnn.auditing.result import FEWEST_TEXTS, Audit
from fastcnn.classifier import Classifier
from fastcnn.packages import require
from fastcnn.runtime.examples import read_examples
from fastcnn.runtime.labels import Labels, as_list
from fastcnn.runtime.mistakes import Mistake
from fastcnn.training.recipe import Choices, check_names
from fastcnn.training.reporter import Reporter

FOLDS, MOST_FOLDS = 5, 100
# With any other setting, the user has chosen a recipe, and it is followed in full.
_MILD_SETTINGS = {
    "tokenizer",
    "stop_words",
    "user_dictionary",
    "max_length",
    "class_weight",
    "seed",
}
_MANY_ROWS, _NARROW = 100_000, {"embed_dim": 32, "num_filters": 32}


def check_request(folds: int, preset: str | None, settings: Mapping[str, Any]) -> Choices:
    """Refuse what is wrong whatever the data."""
    require("scipy", "an audit")
    if not (isinstance(folds, numbers.Integral) and 2 <= folds <= MOST_FOLDS):
        raise ValueError(f"folds must be a whole number from 2 to {MOST_FOLDS}, not {folds!r}")
    check_names(settings)
    return Choices(preset, settings)


def _shortcuts(preset: str | None, given: Mapping[str, Any], rows: int) -> dict[str, Any]:
    """One epoch ranks labels about as well as all do. A narrow network halves the time again."""
    if preset is not None or given.keys() - _MILD_SETTINGS:
        return {}
    return {"epochs": 1, **(_NARROW if rows > _MANY_ROWS else {})}


def audit(
    texts: Iterable[str],
    labels: Any,
    test: Iterable[str] | None = None,
    *,
    folds: int = FOLDS,
    preset: str | None = None,
    device: str | None = None,
    workers: int | None = None,
    verbose: bool = False,
    **settings: Any,
) -> Audit:
    """Find likely wrong labels, copies with different labels, and `test` texts among `texts`.

    Args:
        labels: in any form that `Classifier.fit` takes.
        folds: how many models are trained, each to judge the rows that it did not see.
        preset, device, workers, settings: those of the models, as for `Classifier`.
    """
    choices = check_request(folds, preset, settings)
    from fastcnn.auditing.folds import CrossValidation
    from fastcnn.training.objective import check_class_weight

    reporter = Reporter(verbose, None, is_first=True)
    examples, form, columns = read_examples(texts, labels)
    given = {name: value for name, value in settings.items() if value is not None}
    shortcuts = _shortcuts(preset, given, len(examples.texts))
    classifier = Classifier(preset, device=device, workers=workers, **given, **shortcuts)
    digests, overlaps = copies.digests(examples.texts), None
    if test is not None:
        test = as_list(test, "test")
        if strays := [text for text in test if not isinstance(text, str)]:
            raise TypeError(f"test must hold only texts, not {strays[0]!r:.40}")
        overlaps = copies.overlaps(digests, copies.digests(test))
    filled = [examples.labels[row] for row in digests.nonzero()[0].tolist()]
    if not filled:
        raise ValueError("no row has a text")
    if empty := len(digests) - len(filled):
        reporter.notice(f"Left out {empty:,} rows with empty text")
    classes = Labels.of(filled, form, columns)
    check_class_weight(choices["class_weight"], classes)

    validation = CrossValidation(examples, classes, digests, choices["seed"])
    folds = min(int(folds), validation.distinct_texts)
    dealt, judged = validation.deal(folds), 0
    mistakes: list[Mistake] = []
    for fold in range(folds):
        is_held = dealt == fold
        reporter.say(f"Fold {fold + 1} of {folds}: training on {(~is_held).sum():,} rows")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            if shortcuts:  # which end it early on purpose
                warnings.filterwarnings("ignore", "Training ended")
            found = validation.judge(classifier, is_held)
        for warning in caught if not judged else ():  # the other folds would say the same
            reporter.notice(f"In fold {fold + 1}: {warning.message}")
        if found is not None:
            mistakes += found
            judged += int(is_held.sum())

    mistakes = likeliest_errors_first(mistakes, validation.texts_with, validation.distinct_texts)
    rare = {label for label, count in validation.texts_with.items() if 0 < count < FEWEST_TEXTS}
    return Audit(
        len(filled),
        folds,
        judged,
        [mistake for mistake in mistakes if mistake.disputed not in rare],
        [mistake for mistake in mistakes if mistake.disputed in rare],
        sorted(rare),
        copies.conflicts(digests, examples.labels),
        overlaps,
        examples,
    )
