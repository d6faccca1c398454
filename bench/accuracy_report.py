"""The tables and the chart of docs/accuracy.md, for bench.report."""

from statistics import fmean

from matplotlib.figure import Figure

NAMES = {
    **{"thucnews_titles": "THUCNews titles", "ag_news": "AG News", "cnews": "CNews articles"},
    **{"dbpedia_sample": "DBpedia", "trec": "TREC", "sst2": "SST-2, sentences only"},
    **{"sogou_news": "Sogou articles", "yahoo_sample": "Yahoo! Answers", "mr": "MR"},
    **{"subj": "Subj", "cr": "Customer reviews", "mpqa": "MPQA"},
}
LINES = {"mean_accuracy": "fastcnn", "svm": "TF-IDF SVM", "fasttext": "fastText"}


def _markdown(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _by_rows(results, name):
    """The default recipe's results for one data set."""
    found = (
        row for key, row in results.items() if key.partition(":")[0] == name and " " not in key
    )
    return sorted(found, key=lambda row: row["train_rows"])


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
            f"{min(row['accuracy']):.1f}-{max(row['accuracy']):.1f}",
            f"{row['svm']:.1f}",
            f"{round(row['mean_accuracy'] - row['svm'], 1) + 0:+.1f}",
            f"{row['fasttext']:.1f}",
            f"{fmean(row['confidence']):.1f}",
            f"{fmean(row['cpu_seconds']):.0f}",
        ]
        for name, title in NAMES.items()
        for row in _by_rows(results, name)
    ]
    return _markdown(header, rows)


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
        rows = _by_rows(results, name)
        sizes = [row["train_rows"] for row in rows]
        for (key, label), marker in zip(LINES.items(), "os^", strict=True):
            axes.plot(sizes, [row[key] for row in rows], marker=marker, markersize=4, label=label)
        axes.set(xscale="log", title=NAMES[name], xlabel="training rows")
        axes.set_xticks(sizes, [f"{size:,}" for size in sizes])
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    figure.axes[0].set_ylabel("test accuracy, %")
    figure.axes[0].legend(frameon=False, loc="lower right")
    figure.savefig(path, dpi=110)
