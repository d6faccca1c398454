"""An encoder's tokenizer and its table of pieces, from a folder or the Hugging Face Hub.

Only these two data files are read. The model is never built, so none of its code can run.
"""

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import safetensors
from numpy.typing import NDArray

from fastcnn.datafiles.lines import StrPath
from fastcnn.packages import require

# Where sentence-transformers keeps a model's first module.
_FOLDERS = ("", "0_StaticEmbedding/", "0_Transformer/")
_TABLE = re.compile(
    r"(^|\.)(word_embeddings|embed_tokens|tok_embeddings|token_embedding|embedding|wte|shared)"
    r"\.weight$|^embeddings$"
)
_BERT_SPECIAL = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


class _Files:
    def __init__(self, encoder: StrPath) -> None:
        self._encoder, self._is_local = encoder, os.path.isdir(encoder)
        self._unreachable: Exception | None = None
        # What looks like a mistyped path is not sent to the Hub.
        is_name = isinstance(encoder, str) and _HUB_NAME.fullmatch(encoder)
        if not self._is_local and (not is_name or os.path.exists(encoder)):
            raise ValueError(
                f"the encoder {encoder} is neither a folder nor a name on the Hugging Face Hub, "
                "such as sentence-transformers/all-MiniLM-L6-v2"
            )

    def get(self, name: str) -> Path | None:
        if self._is_local:
            return path if (path := Path(self._encoder, name)).is_file() else None
        hub = require("huggingface_hub", "an encoder from the Hub")
        if isinstance(cached := hub.try_to_load_from_cache(self._encoder, name), str):
            return Path(cached)  # so that later runs need no network, and give the same model
        is_offline = self._unreachable is not None  # each try would wait again
        try:
            return Path(hub.hf_hub_download(self._encoder, name, local_files_only=is_offline))
        except hub.errors.LocalEntryNotFoundError as error:
            self._unreachable = self._unreachable or error  # another choice may be in the cache
        except hub.errors.EntryNotFoundError:
            pass
        except hub.errors.RepositoryNotFoundError:
            raise ValueError(
                f"the encoder {self._encoder} is no folder, and the Hugging Face Hub has no such "
                "model, or gives it only to those who are logged in"
            ) from None
        return None

    def first(self, *names: str, folders: tuple[str, ...] = _FOLDERS) -> tuple[Path, str]:
        """The first of these files that the encoder has, and its folder there."""
        for name in names:
            for folder in folders:
                if path := self.get(folder + name):
                    return path, folder
        if error := self._unreachable:
            raise OSError(
                f"the encoder {self._encoder} is no folder, and could not be fetched from the "
                f"Hugging Face Hub: {error.__cause__ or error}"
            )
        raise ValueError(f"the encoder {self._encoder} has none of {', '.join(names)}")


def word_piece_tokenizer(pieces: Iterable[str], lowercase: bool) -> dict[str, Any]:
    """The tokenizer.json that BERT's vocab.txt stands for."""
    ids = {piece: index for index, piece in enumerate(pieces)}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    special = (piece for piece in _BERT_SPECIAL if piece in ids)
    return {
        "version": "1.0",
        "added_tokens": [{"id": ids[p], "content": p, "special": True, **flags} for p in special],
        "normalizer": {
            **{"type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": True},
            **{"strip_accents": None, "lowercase": lowercase},
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {
            **{"type": "WordPiece", "vocab": ids, "unk_token": "[UNK]"},
            **{"continuing_subword_prefix": "##", "max_input_chars_per_word": 100},
        },
    }


def _tokenizer(path: Path, files: _Files, folder: str) -> Any:
    if path.name == "vocab.txt":
        config = files.get(f"{folder}tokenizer_config.json")
        lowercase = not config or json.loads(config.read_bytes()).get("do_lower_case", True)
        pieces = path.read_text("utf-8").removesuffix("\n").split("\n")
        description = word_piece_tokenizer(pieces, lowercase)
    else:
        description = json.loads(path.read_bytes()) | {"padding": None}
    tokenizer = require("tokenizers", "an encoder").Tokenizer.from_str(json.dumps(description))
    # Release 1 of tokenizers needs this step. Transformers still holds many users to release 0.
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def _table_name(names: Any) -> str:
    if (name := next(filter(_TABLE.search, names), None)) is None:
        raise ValueError("it has no table of token embeddings")
    return name


def _table(path: Path) -> NDArray[Any]:
    if path.suffix == ".bin":
        torch = require("torch", "an encoder in PyTorch's format")
        tensors = torch.load(path, "cpu", weights_only=True)
        return tensors[_table_name(tensors)].float().numpy(force=True)
    with safetensors.safe_open(path, "np") as tensors:
        name = _table_name(names := tensors.keys())
        if tensors.get_slice(name).get_dtype() != "BF16":
            table = tensors.get_tensor(name)
            # In a quantised model2vec model, pieces share rows.
            return table[tensors.get_tensor("mapping")] if "mapping" in names else table
    require("torch", "an encoder in bfloat16")
    with safetensors.safe_open(path, "pt") as tensors:
        return tensors.get_tensor(name).float().numpy()


def read_encoder(encoder: StrPath) -> tuple[Any, NDArray[Any]]:
    """A tokenizer of the tokenizers package, and a row for each of its ids."""
    require("tokenizers", "an encoder")
    files = _Files(encoder)
    path, folder = files.first("tokenizer.json", "vocab.txt")
    names = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin")
    weights, _ = files.first(*names, folders=(folder,))
    try:
        tokenizer, path = _tokenizer(path, files, folder), weights
        if path.suffix == ".json":
            shards = json.loads(path.read_bytes())["weight_map"]
            path, _ = files.first(Path(shards[_table_name(shards)]).name, folders=(folder,))
        table = _table(path)
    except (ImportError, MemoryError, OSError):
        raise
    except Exception as error:  # the tokenizers package raises nothing narrower
        reason = str(error).partition("\n")[0].partition(". ")[0]
        raise ValueError(f"{path.name} of the encoder {encoder} is unusable: {reason}") from None
    if table.ndim != 2 or len(table) < tokenizer.get_vocab_size(with_added_tokens=False):
        raise ValueError(f"the encoder {encoder} has more tokens than rows in {path.name}")
    return tokenizer, table
