"""From a text to labels, in words exact enough to write each tokenizer again from.

examples/onnx_tokenizer.mjs follows these words alone, and the tests hold it to fastcnn's own ids.
A name in backticks is a key of vocabulary.json.
"""

from importlib import metadata

from fastcnn.export import tables
from fastcnn.runtime.model import Model
from fastcnn.text.alphabet import CharEncoder
from fastcnn.text.tokenizer import CUSTOM, RULES, Tokenizer

_TERMS = (
    "Follow these steps in order. A character is a Unicode code point, not a byte or a UTF-16 "
    "unit. A range [first, last] includes both of its code points. Names in backticks are keys of "
    "this file. Places in lists count from 0."
)
_FOLDING = (
    "Definitions. A space is a character in a range of `unicode.spaces`, and a letter is one in a "
    "range of `unicode.letters`. To fold a string, replace each space with U+0020, and each "
    "character that is a key of `unicode.folds` with its value, once. An apostrophe is a "
    "character that folds to U+0027."
)
_COMPOSE = "Normalise the text to Unicode's form NFC."
_SPLITS = {
    "char": "Each character that is not a space is a token.",
    "whitespace": "Each longest run of characters that are not spaces is a token.",
    "english": (
        "Each longest run of letters is a token, and so is each other character that is not a "
        "space. But an apostrophe directly after a letter makes one token with the letters, if "
        "any, that directly follow it."
    ),
}
_PIECES = (
    "Cut the text into pieces from the left. If at most 400 characters remain, they are the last "
    "piece. Otherwise the next piece is the longest start of the remainder that has 2 to 401 "
    "characters and ends with a character of `piece_ends`; if there is none, it is 400 characters."
)
_JIEBA = (
    "Find the words of each piece, as jieba does. A block is a longest run of the characters "
    "U+4E00 to U+9FD5, a-z, A-Z, 0-9 and +#&._%- . Each character outside the blocks is a word. "
    "Each block is cut by the next three steps. Use 64-bit floats, and add from left to right.",
    "Choose a block's words, working back from its end, where the best total is 0. The candidates "
    "at a place are the keys of `jieba.counts` that start there; if there is none, the one "
    "candidate is the single character, with a count of 1. A candidate's total is "
    "`jieba.scores`[its count] plus the best total at the place after it. The best has the highest "
    "total, or in a tie is the longest. Then read the best candidates from the block's start.",
    "Join each longest run of two or more of these words that have one character each. If the "
    "result is a key of `jieba.counts`, the run stays as it was. Otherwise cut it anew: each "
    "longest run of U+4E00 to U+9FD5 is cut by the next step; in what lies between those, each "
    r"match of the regular expression [a-zA-Z0-9]+(\.[0-9]+)?%? is a word, and so is each longest "
    "stretch outside the matches.",
    "Tag each character of that run B, E, M or S by Viterbi's method. A character's emission for a "
    "tag is `jieba.emission`[tag][character], or -3.14e100 if absent. The first character's total "
    "is `jieba.start`[tag] + emission. A later one's is the highest of (previous total + "
    "`jieba.transition`[previous tag][tag] + emission), over the transitions listed. The last tag "
    "is E or S, whichever has the higher total. In every tie take the tag later in the alphabet. A "
    "word ends at each E and each S. A word in `jieba.always_split` becomes its characters.",
)
_SPELLING = (
    "Definition. To spell a longest run of characters in the ranges of `pinyin.chinese`, go from "
    "its left. If keys of `pinyin.phrases` start at the current place, take the longest one's "
    "syllables and go on after it. Otherwise spell the current character alone and go on. Alone, "
    "a character's syllable is `pinyin.characters`[character], or itself if absent."
)
_PINYIN_WORDS = (
    f"Split each piece by this rule: {_SPLITS['english']} Spell the piece's runs of Chinese. A "
    "token whose first character got a syllable other than itself gives that syllable as its word. "
    "Any other token, folded, is its own word."
)
_JOIN = "From here on, the text is the words of all pieces, joined by U+0020."
_TO_IDS = (
    "Fold each token. Drop those in `folded_stop_words`. Keep the first `max_length` of the rest.",
    "A token's id is its place in `tokens`, or `unknown_id` if it is not there.",
    "Where the ids at places i and i + 1, as the last step gave them, are entry n of `pairs`, the "
    "id at place i becomes n plus the length of `tokens`. The number of ids stays the same.",
)
_SPELL_TEXT = {
    "plain": "Replace each run of Chinese with its syllables, with nothing between them.",
    "tones": (
        "List the syllables of each run of Chinese and, in their places, each longest run of other "
        "characters as one item. From here on, the text is these items joined by U+0020."
    ),
}
_CHARACTER_IDS = (
    "Keep the first `max_length` characters. A character's id is 1 plus its place in "
    "`characters.alphabet`, or 0 if it is not there. Drop the zeros at the end."
)
_RUN = (
    "Pad the texts' ids on the right with `pad_id` to one length, of at least 1, and give them to "
    "model.onnx as its input ids: int64 [texts, length]. Its outputs, logits and probabilities, "
    "are float32 [texts, labels], in the order of `labels`.",
    "A label's margin is its logit minus its entry of `cutoffs`. If `multi_label` is false, a "
    "text's label is the one with the highest margin. If it is true, its labels are those with a "
    "margin above 0; if there is none and `may_be_empty` is false, it has the one with the highest "
    "margin.",
    "Check your code on `tests`. Each text must give exactly its ids, and its logits and "
    "probabilities to about 1e-4. The other keys of a test show stages on the way.",
)


def _segmenting(tokenizer: Tokenizer) -> tuple[list[str], tables.Table]:
    """How a piece becomes words."""
    if tokenizer.name == "jieba":
        return list(_JIEBA), {"jieba": tables.jieba_table(tokenizer)}
    if tokenizer.name == "pinyin":
        return [_SPELLING, _PINYIN_WORDS], {"pinyin": tables.pinyin_table("plain")}
    if tokenizer.name == CUSTOM:
        return [
            "Find the words of each piece with the function that the model was trained with, which "
            "is not in this file. Strip the characters of `white_space` from each word's ends, "
            "and replace each run of them inside it with one _ ."
        ], {"white_space": tables.white_space()}
    return [
        f"Find the words of each piece with cut(piece, hmm=true) of rjieba "
        f"{metadata.version('rjieba')}, which is the Rust crate jieba-rs with its built-in "
        "dictionary. That dictionary is not in this file."
    ], {}


def _token_steps(tokenizer: Tokenizer) -> tuple[list[str], tables.Table]:
    steps = [_FOLDING, _COMPOSE] if tokenizer.composes else [_FOLDING]
    needed = {"folded_stop_words": sorted(tokenizer.skipped), "unicode": tables.unicode_table()}
    if tokenizer.name not in RULES:
        segmenting, more = _segmenting(tokenizer)
        steps += [_PIECES, *segmenting, _JOIN]
        needed |= {"piece_ends": tables.white_space() + "，。！？；", **more}
    return [*steps, f"Split the text. {_SPLITS[tokenizer.rule]}", *_TO_IDS], needed


def _character_steps(encoder: CharEncoder) -> tuple[list[str], tables.Table]:
    steps, needed = ["Normalise the text to Unicode's form NFKC."], {}
    if encoder.pinyin:
        steps += [_SPELLING, _SPELL_TEXT[encoder.pinyin]]
        needed["pinyin"] = tables.pinyin_table(encoder.pinyin)
    if encoder.lowercase:
        steps.append("Lower the text's case by Unicode's full default mapping, with no locale.")
    return [*steps, _CHARACTER_IDS], needed


def steps_and_tables(model: Model) -> tuple[list[str], tables.Table]:
    """This model's steps, and the tables that they name beyond its vocabulary."""
    if isinstance(model.encoder, CharEncoder):
        steps, needed = _character_steps(model.encoder)
    else:
        steps, needed = _token_steps(model.encoder.tokenizer)
    return [_TERMS, *steps, *_RUN], needed
