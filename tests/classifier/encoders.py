"""Small made-up encoders, saved in each layout that real ones come in."""

import json

import numpy as np
import safetensors.numpy
import safetensors.torch
import torch

from fastcnn.datafiles.encoders import word_piece_tokenizer

TOPICS, WORDS = 3, 60  # as `sample.topics` spells them: w0 to w59 are of the first topic
BERT_TABLE = "bert.embeddings.word_embeddings.weight"
SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"]
PIECES = [*SPECIAL, *(f"w{n}" for n in range(TOPICS * WORDS)), "##s", "мир"]


def table_of(topic_of_piece, dim=24):
    """The rows of one topic lie together."""
    random = np.random.default_rng(0)
    centres = random.normal(size=(TOPICS + 1, dim))
    noise = random.normal(0, 0.3, (len(topic_of_piece), dim))
    return (centres[topic_of_piece] + noise).astype("f2")


TABLE = table_of([-1] * len(SPECIAL) + [n // WORDS for n in range(TOPICS * WORDS)] + [-1, -1])
TABLE = torch.tensor(TABLE).bfloat16().float().numpy()  # so that every layout holds it exactly


def save_word_pieces(folder, layout="transformer"):
    folder /= "0_StaticEmbedding" if layout == "static" else ""
    folder.mkdir(parents=True, exist_ok=True)
    if layout == "old":
        (folder / "vocab.txt").write_text("\n".join(PIECES), "utf-8")
        torch.save({BERT_TABLE: torch.tensor(TABLE)}, folder / "pytorch_model.bin")
        return
    padding = {"strategy": {"Fixed": 8}, "direction": "Right", "pad_type_id": 0}
    padding |= {"pad_id": len(SPECIAL), "pad_token": "w0"}  # so that any padding would show
    tokenizer = word_piece_tokenizer(PIECES, lowercase=True) | {"padding": padding}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    table, name = torch.tensor(TABLE), "model.safetensors"
    tensors = {
        "transformer": {"bert.embeddings.position_embeddings.weight": -table, BERT_TABLE: table},
        "static": {"embedding.weight": table},
        "model2vec": {"embeddings": table.half(), "weights": torch.ones(len(table))},
        "quantised": {"embeddings": table.flip(0), "mapping": torch.arange(len(table)).flip(0)},
        "sharded": {"model.embed_tokens.weight": table.bfloat16()},
    }[layout]
    if layout == "sharded":
        name = "model-2.safetensors"
        shards = {"lm_head.weight": "absent.safetensors", **dict.fromkeys(tensors, name)}
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    safetensors.torch.save_file(tensors, folder / name)


def save_sentence_pieces(folder, topics):
    """A cased, multilingual kind. `topics` has each piece's; "▁" marks the start of a word."""
    pieces = [["<unk>", 0.0], *([piece, -1.0] for piece in topics)]
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
    (unknown,) = word_piece_tokenizer(["[UNK]"], lowercase=False)["added_tokens"]
    tokenizer = {"version": "1.0", "added_tokens": [unknown | {"content": "<unk>"}]}
    tokenizer |= {"pre_tokenizer": spaces, "decoder": spaces}
    tokenizer["model"] = {"type": "Unigram", "unk_id": 0, "vocab": pieces}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    table = table_of([-1, *topics.values()])
    safetensors.numpy.save_file({BERT_TABLE: table}, folder / "model.safetensors")
    return dict(zip(topics, table[1:].astype(np.float32), strict=True))
