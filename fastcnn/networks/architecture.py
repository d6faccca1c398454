"""The description of a network: its family, and the arguments of that family's class."""

from typing import Any

Architecture = dict[str, Any]

TEXTCNN = "textcnn"
TABLE = "embedding.weight"  # the name of a TextCNN's token vectors among its weights
LINEAR, PRIOR = "linear.weight", "linear.prior"  # of a TextCNN that has a linear term
CHARACTER_FAMILIES: dict[str, dict[str, Any]] = {
    "lrn-charfcn": {},
    "lrn-charfcn-large": {"large": True},
    "lrn-charcnn": {"head": "dense"},
    "charcnn": {"head": "dense", "lrn": False},
}
FAMILIES = (TEXTCNN, *CHARACTER_FAMILIES)


def padding_margin(architecture: Architecture) -> int:
    """The padding after a text beyond which more changes nothing."""
    if architecture["family"] == TEXTCNN:
        return max(architecture["kernel_sizes"])
    return architecture["length"]
