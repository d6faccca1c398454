"""Texts in, labels out, by scikit-learn's conventions."""

import math
import numbers
import sys
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fastcnn.datafiles.lines import StrPath
from fastcnn.packages import require
from fastcnn.runtime import storage
from fastcnn.runtime.labels import (
    INDICATOR,
    SINGLE,
    Label,
    Labels,
    Ranking,
    as_list,
    check_threshold,
)
from fastcnn.runtime.model import MEMORY_BUDGET, Model
from fastcnn.text.segmenters import Cut
from fastcnn.training.recipe import SETTINGS, Choices, check_names

if TYPE_CHECKING:  # each method imports what only it needs, since start-up time counts
    from fastcnn.runtime.explain import Explanation
    from fastcnn.runtime.metrics import Report
    from fastcnn.runtime.mistakes import Mistake

_OWN_PARAMETERS = ("preset", "device", "workers", "verbose", "start_from")


def _joined(batches: list[NDArray[Any]]) -> NDArray[Any]:
    return batches[0] if len(batches) == 1 else np.concatenate(batches)


class NotFittedError(ValueError, AttributeError):
    """The classifier has been neither fitted nor loaded."""


class Classifier:
    """A convolutional text classifier. With no arguments, the data chooses the recipe.

    Args:
        preset: "thucnews", "cnews", "headlines" or "kim", for that published network and recipe.
        device: by default, a GPU trains when there is one, and a TextCNN predicts on the CPU.
        workers: threads, and processes for jieba and pinyin.
        verbose: report progress on standard error.
        start_from: a model's folder, or a fitted Classifier, that `fit` teaches new rows.
        settings: any of those in docs/classifier.md, such as `tokenizer`, `epochs` or `seed`.
    """

    compression_: dict[str, float]  # only on what `compress` returns

    def __init__(
        self,
        preset: str | None = None,
        *,
        device: str | None = None,
        workers: int | None = None,
        verbose: bool = False,
        start_from: "StrPath | Classifier | None" = None,
        **settings: Any,
    ) -> None:
        check_names(settings)
        self.preset, self.device, self.workers, self.verbose = preset, device, workers, verbose
        self.start_from = start_from
        vars(self).update(dict.fromkeys(SETTINGS), **settings)

    def fit(
        self,
        texts: Iterable[str],
        labels: Any,
        sample_weight: Any = None,
        *,
        dev: tuple[Iterable[str], Any] | None = None,
        checkpoint: StrPath | None = None,
        resume: bool = False,
        tensorboard: StrPath | None = None,
        distributed: bool = False,
    ) -> "Classifier":
        """Train, and keep the model that does best on the dev texts.

        Args:
            labels: a label for each text; or a list of labels for each; or a matrix of 0 and 1.
            sample_weight: how much each row counts, relative to the others.
            dev: texts and labels. Without them, some training texts are held out.
            checkpoint: a file that keeps the run's state, for `resume` to continue from.
            tensorboard: a folder for TensorBoard's logs.
            distributed: share the work with the other processes that torchrun started.
        """
        require("scipy", "training")
        from fastcnn.runtime.examples import read_examples
        from fastcnn.training.continuing import continue_from
        from fastcnn.training.fit import fit
        from fastcnn.training.machine import Machine
        from fastcnn.training.reporter import Reporter
        from fastcnn.training.splits import weighted, with_text

        choices = Choices(self.preset, {name: getattr(self, name) for name in SETTINGS})
        if resume and checkpoint is None:
            raise ValueError("resume=True needs the checkpoint file to resume from")
        machine = Machine.choose(self.device, self.workers, distributed)
        reporter = Reporter(self.verbose, tensorboard, is_first=machine.rank == 0)
        old = self._starting_model()
        train, form, columns = read_examples(texts, labels, old.labels if old else None)
        train = with_text(weighted(train, sample_weight), reporter)
        if old is None:
            classes = Labels.of(train.labels, form, columns)
            self.model_ = fit(
                train, classes, dev, choices, machine, reporter, checkpoint, resume, self.device
            )
        else:
            new = continue_from(old, train, form, columns, dev, choices, machine.workers, reporter)
            self.model_ = replace(new, device=self.device)
        return self

    def _starting_model(self) -> Model | None:
        start, cut = self.start_from, vars(self)["tokenizer"]
        if start is None or isinstance(start, Classifier):
            return None if start is None else start.fitted
        if not isinstance(start, str | PathLike):
            raise TypeError(f"start_from must be a folder or a Classifier, not {start!r:.60}")
        return storage.load(start, cut if callable(cut) else None)

    def predict(self, texts: Iterable[str], threshold: float | None = None) -> Any:
        """An array of labels; with several labels to a text, the form that `fit` was given.

        No label is given with a probability below `threshold`. A lone label is then None.
        """
        labels = self.fitted.labels
        check_threshold(threshold)
        batches = self._logits(texts)
        if labels.form == INDICATOR:
            return _joined([labels.chosen(logits, threshold) for logits in batches]).astype(int)
        if labels.form == SINGLE and threshold is None:
            return labels.array[_joined([labels.best(logits) for logits in batches])]
        rows = [row for logits in batches for row in labels.decide(logits, threshold)]
        return rows if labels.is_multi else np.array([r[0] if r else None for r in rows], object)

    def predict_logits(self, texts: Iterable[str]) -> NDArray[np.float32]:
        """[texts, classes], in the order of `classes_`."""
        return _joined(list(self._logits(texts)))

    def predict_proba(self, texts: Iterable[str]) -> NDArray[np.float32]:
        """[texts, classes], in the order of `classes_`."""
        return self.fitted.labels.probabilities(self.predict_logits(texts))

    def predict_top(
        self, texts: Iterable[str], k: int | None = None, threshold: float | None = None
    ) -> list[Ranking]:
        """For each text, its `k` likeliest labels and their probabilities, to six decimals.

        Without `k`, the labels are those that `predict` gives. None is below `threshold`.
        """
        if k is not None and k < 1:
            raise ValueError(f"k must be at least 1, not {k}")
        check_threshold(threshold)
        rank = self.fitted.labels.ranked
        return [row for logits in self._logits(texts) for row in rank(logits, k, threshold)]

    def explain(self, texts: Iterable[str], label: Label | None = None) -> list["Explanation"]:
        """The phrases behind each text's likeliest label, or behind `label`."""
        from fastcnn.runtime.explain import explain

        return explain(self.fitted, as_list(texts, "texts"), label)

    def evaluate(
        self, texts: Iterable[str], labels: Any, report: "Report | None" = None
    ) -> "Report":
        """Accuracy, F1 and the rest. Pass the last `report` to add a further batch to it."""
        from fastcnn.runtime.examples import read_examples
        from fastcnn.runtime.metrics import Report

        known = self.fitted.labels
        examples, _, _ = read_examples(texts, labels, known)
        total = report or Report(known)
        batches = self.fitted.logits(examples.texts, self.workers, total.add_cut_texts)
        truths = iter(examples.labels)
        for logits in batches:
            total.add_scored(list(islice(truths, len(logits))), logits)
        if report is None:  # a further batch may well hold only new labels
            total.check_labels()
        return total

    def errors(self, texts: Iterable[str], labels: Any) -> list["Mistake"]:
        """The texts that the model gets wrong, surest first, with the phrases that misled it."""
        from fastcnn.runtime.examples import read_examples
        from fastcnn.runtime.mistakes import errors

        examples, _, _ = read_examples(texts, labels, self.fitted.labels)
        return errors(self.fitted, examples, self.workers)

    def score(self, texts: Iterable[str], labels: Any) -> float:
        """The share of texts whose labels are all right."""
        return self.evaluate(texts, labels).accuracy

    def save(self, folder: StrPath) -> None:
        """Write the model, replacing one that is there only once the new one is whole."""
        storage.save(self.fitted, folder)

    def compress(
        self,
        texts: Iterable[str] | None = None,
        labels: Any = None,
        *,
        megabytes: float | None = None,
    ) -> "Classifier":
        """A much smaller classifier with nearly the same answers. This one is left as it is.

        The new one's `compression_` has both sizes, and both accuracies on any `texts` and
        `labels`, which are only measured on.

        Args:
            megabytes: the most for the saved folder. By default 3, or more where accuracy needs it.
        """
        from fastcnn.runtime.compression import accuracy_figures, compress, describe

        if (texts is None) != (labels is None):
            raise ValueError("to measure accuracy, give both texts and labels")
        small = Classifier(**self.get_params())
        small.model_ = compress(self.fitted, megabytes)
        before, after = map(storage.saved_size, (self.fitted, small.fitted))
        small.compression_ = {"bytes_before": before, "bytes_after": after}
        if texts is not None:
            texts, labels = (list(x) if isinstance(x, Iterator) else x for x in (texts, labels))
            reports = self.evaluate(texts, labels), small.evaluate(texts, labels)
            small.compression_ |= accuracy_figures(*reports)
        if self.verbose:
            print(describe(small.compression_), file=sys.stderr)
        return small

    def export(self, folder: StrPath) -> list[Path]:
        """Write model.onnx and vocabulary.json, and return their paths."""
        require("torch", "export")
        from fastcnn.export import export_onnx

        return export_onnx(self.fitted, folder)

    @property
    def fitted(self) -> Model:
        try:
            return self.model_
        except AttributeError:
            raise NotFittedError("call fit first, or use fastcnn.load") from None

    @property
    def classes_(self) -> NDArray[Any]:
        return self.fitted.labels.array

    @property
    def history_(self) -> list[dict[str, float]]:
        """The step, epoch, losses and dev accuracy at each check."""
        return self.fitted.history

    def _logits(self, texts: Iterable[str]) -> Iterable[NDArray[np.float32]]:
        return self.fitted.logits(as_list(texts, "texts"), self.workers)

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return {name: getattr(self, name) for name in (*_OWN_PARAMETERS, *SETTINGS)}

    def set_params(self, **parameters: Any) -> "Classifier":
        check_names({k: v for k, v in parameters.items() if k not in _OWN_PARAMETERS})
        vars(self).update(parameters)
        return self

    def __getstate__(self) -> dict[str, Any]:
        """The model goes in its saved form, which every later release reads."""
        state = dict(vars(self))
        if (model := state.get("model_")) is not None:
            cut = getattr(getattr(model.encoder, "tokenizer", None), "cut", None)
            placement = {"device": model.device, "memory_budget": model.memory_budget}
            state["model_"] = (*storage.saved_form(model), cut, placement)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(dict.fromkeys((*_OWN_PARAMETERS, *SETTINGS)), **state)
        if "model_" in state:
            self.model_ = storage.from_saved_form(*state["model_"])

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import ClassifierTags, InputTags, Tags, TargetTags

        return Tags(
            estimator_type="classifier",
            target_tags=TargetTags(required=True),
            classifier_tags=ClassifierTags(multi_label=True),
            input_tags=InputTags(two_d_array=False, string=True),
        )

    def __repr__(self) -> str:
        parameters = self.get_params().items()
        shown = (f"{k}={v!r:.60}" for k, v in parameters if v is not None and v is not False)
        return f"Classifier({', '.join(shown)})"


def load(
    folder: StrPath,
    *,
    tokenizer: Cut | None = None,
    device: str | None = None,
    workers: int | None = None,
    memory_budget: int = MEMORY_BUDGET,
) -> Classifier:
    """Open a saved model.

    Args:
        tokenizer: needed only if the model was trained with a function.
        device: by default the CPU for a TextCNN, which then needs no torch.
        workers: threads for a prediction, and processes for jieba and pinyin.
        memory_budget: the most bytes that a TextCNN keeps for the tokens it has seen. A smaller
            one gives the same results more slowly.
    """
    if not (isinstance(memory_budget, numbers.Real) and 0 <= float(memory_budget) < math.inf):
        raise ValueError(f"memory_budget must be a number of bytes from 0, not {memory_budget!r}")
    model = storage.load(folder, tokenizer, device=device, memory_budget=int(memory_budget))
    settings = {name: value for name, value in model.settings.items() if name in SETTINGS}
    if (text := getattr(model.encoder, "tokenizer", None)) is not None:
        settings |= {"stop_words": text.stop_words, "user_dictionary": text.dictionary}
        settings["tokenizer"] = tokenizer or text.name
    classifier = Classifier(device=device, workers=workers, **settings)
    classifier.model_ = model
    return classifier
