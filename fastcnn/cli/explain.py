"""Show the phrases behind each prediction."""

import argparse
import sys

from fastcnn.cli import inputs, options, output
from fastcnn.runtime.explain import Explanation
from fastcnn.runtime.metrics import printable

_TEXTS_AT_ONCE = 64  # an explanation can take a thousand times the memory of a label


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_input_arguments(parser)
    parser.add_argument("--label", help="explain this label, not the likeliest")
    parser.add_argument(
        "--top", type=options.positive, default=8, help="phrases shown (default: 8)"
    )
    parser.add_argument("--json", action="store_true", help="print JSON Lines, with every phrase")


def describe(text: str, explanation: Explanation, top: int) -> str:
    strongest = sorted(explanation.phrases, key=lambda phrase: -abs(phrase.contribution))
    shown, rest = sorted(strongest[:top], key=lambda p: -p.contribution), strongest[top:]
    terms = [(phrase.contribution, phrase.text or "(no text)") for phrase in shown]
    if rest:
        terms.append((sum(phrase.contribution for phrase in rest), f"({len(rest)} other phrases)"))
    terms += [(explanation.bias, "(bias)"), (explanation.logit, "= logit")]
    lines = [
        text if len(text) <= 200 else f"{text[:200]}...",
        f"  {explanation.label} ({explanation.probability:.1%})",
        *(f"  {value:+8.3f}  {name}" for value, name in terms),
    ]
    return "\n".join(map(printable, lines))


def run(arguments: argparse.Namespace) -> None:
    classifier = options.load_model(arguments)
    label = classifier.fitted.labels.by_name().get(arguments.label, arguments.label)
    _, batches = inputs.input_batches(arguments, classifier)

    def shown(text: str, explanation: Explanation) -> str:
        if not arguments.json:
            return f"{describe(text, explanation, arguments.top)}\n\n"
        phrases = list(map(vars, explanation.phrases))
        return f"{output.json_line({'text': text, **vars(explanation), 'phrases': phrases})}\n"

    for batch in batches:
        for start in range(0, len(batch.texts), _TEXTS_AT_ONCE):
            texts = batch.texts[start : start + _TEXTS_AT_ONCE]
            sys.stdout.write("".join(map(shown, texts, classifier.explain(texts, label))))
        sys.stdout.flush()
