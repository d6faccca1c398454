"""The tables and the chart of accuracy in docs/, for bench.report."""

import re
from statistics import fmean

from matplotlib.figure import Figure

NAMES = {
    **{"thucnews_titles": "THUCNews titles", "ag_news": "AG News", "cnews": "CNews articles"},
    **{"dbpedia_sample": "DBpedia", "trec": "TREC", "sst2": "SST-2, sentences only"},
    **{"sogou_news": "Sogou articles", "yahoo_sample": "Yahoo! Answers", "mr": "MR"},
    **{"subj": "Subj", "cr": "Customer reviews", "mpqa": "MPQA"},
    **{"multilabel_jd": "JD reviews, 15 labels", "multilabel_events": "News events, 34 labels"},
}
LINES = {"mean_accuracy": "fastcnn", "svm": "TF-IDF SVM", "fasttext": "fastText"}
ENCODER_LINES = {"mean_accuracy": "fastcnn from an encoder", "whole_encoder": "The whole encoder"}
CHARTED_ENCODERS = {
    "thucnews_titles": "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "ag_news": "sentence-transformers/all-MiniLM-L6-v2",
}


def _markdown(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _by_rows(results, name, options=""):
    """The default recipe's results for one data set."""
    found = (row for key, row in results.items() if re.fullmatch(rf"{name}(:\d+)?{options}", key))
    return sorted(found, key=lambda row: row["train_rows"])


def _range(values, form=".1f"):
    return f"{min(values):{form}}-{max(values):{form}}"


def _title(case):
    return NAMES[case.partition(":")[0]]


def _seconds(row):
    return f"{fmean(row['cpu_seconds']):.0f}"


def table(results):
    header = [
        "Data",
        "Rows",
        "fastcnn",
        "Range",
        "SVM",
        "Gain",
        "fastText",
        "Confidence",
        "Seconds",
    ]
    rows = [
        [
            title,
            f"{row['train_rows']:,}",
            f"{row['mean_accuracy']:.1f}",
            _range(row["accuracy"]),
            f"{row['svm']:.1f}",
            f"{round(row['mean_accuracy'] - row['svm'], 1) + 0:+.1f}",
            f"{row['fasttext']:.1f}",
            f"{fmean(row['confidence']):.1f}",
            _seconds(row),
        ]
        for name, title in NAMES.items()
        for row in _by_rows(results, name)
    ]
    return _markdown(header, rows)


def encoder_table(results):
    header = ["Data", "Rows", "Encoder", "fastcnn from it", "Without", "SVM", "Whole encoder"]
    rows = []
    for key, row in results.items():
        case, _, encoder = key.partition(" --encoder ")
        if encoder:
            plain = results[case]
            figures = row["mean_accuracy"], plain["mean_accuracy"], plain["svm"]
            figures += row.get("whole_encoder"), fmean(row["confidence"])
            shown = ("" if figure is None else f"{figure:.1f}" for figure in figures)
            name = encoder.partition("/")[2]
            rows.append([_title(case), f"{row['train_rows']:,}", name, *shown, _seconds(row)])
    return _markdown([*header, "Confidence", "Seconds"], rows)


def preset_table(results):
    """`results` must also have the default recipe's, for each case."""
    header = ["Preset", "Data", "Rows", "Changed", "Accuracy", "Range", "Warned", "Seconds"]
    rows = []
    for key, row in results.items():
        case, _, options = key.partition(" --preset ")
        if options:
            preset, _, changes = options.partition(" ")
            about = [
                f"`{preset}`",
                _title(case),
                f"{row['train_rows']:,}",
                changes and f"`{changes}`",
            ]
            scores = [f"{row['mean_accuracy']:.1f}", _range(row["accuracy"])]
            warned = f"{sum(row['unfinished'])} of {len(row['accuracy'])}"
            default = f"{results[case]['mean_accuracy']:.1f}"
            rows.append([*about, *scores, warned, _seconds(row), default])
    return _markdown([*header, "Default recipe"], rows)


def audit_table(results):
    header = ["Data", "Rows", "In the first 100", "Range", "In the first 200", "Agreement"]
    rows = [
        [
            _title(key.split()[0]) + ", systematic" * ("--systematic" in key),
            f"{row['rows']:,}",
            f"{row['mean']:.0f}",
            _range(row["in_first_100"], "d"),
            *(f"{fmean(row[name]):.0f}" for name in ("in_first_200", "agreement")),
            _seconds(row),
        ]
        for key, row in results.items()
    ]
    return _markdown([*header, "Seconds"], rows)


def compression_table(results):
    header = ["Data", "MB before", "MB after", "Accuracy before", "Accuracy after"]
    rows = [
        [
            title,
            f"{max(run['bytes_before'] for run in runs) / 1e6:.1f}",
            f"{max(run['bytes_after'] for run in runs) / 1e6:.3f}",
            *(
                f"{100 * fmean(r[f'accuracy_{when}'] for r in runs):.2f}"
                for when in ("before", "after")
            ),
        ]
        for name, title in NAMES.items()
        if (runs := results.get(name, {}).get("compressed"))
    ]
    return _markdown(header, rows)


def continuing_table(results):
    header = ["New class", "Its rows, of 600", "Its recall", "Its precision"]
    names = ("recall", "precision", "old_before", "old_after")
    rows = [
        [row["class"], str(row["new_rows"]), *(f"{100 * row[name]:.1f}" for name in names)]
        for row in results
    ]
    return _markdown([*header, "Old classes before", "After"], rows)


def chart(results, path):
    figure = Figure(figsize=(8, 3.4), layout="constrained")
    for axes, name in zip(figure.subplots(1, 2, sharey=True), NAMES, strict=False):
        markers = iter("Dvos^")
        for lines, options in (ENCODER_LINES, f" --encoder {CHARTED_ENCODERS[name]}"), (LINES, ""):
            for key, label in lines.items():
                rows = [row for row in _by_rows(results, name, options) if key in row]
                sizes, style = [row["train_rows"] for row in rows], f"{next(markers)}-"
                axes.plot(sizes, [row[key] for row in rows], style, markersize=4, label=label)
        axes.set(xscale="log", title=NAMES[name], xlabel="training rows")
        axes.set_xticks(sizes, [f"{size:,}" for size in sizes])
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    figure.axes[0].set_ylabel("test accuracy, %")
    figure.axes[0].legend(frameon=False, loc="lower right")
    figure.savefig(path, dpi=110)
