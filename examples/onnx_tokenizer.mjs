// Every fastcnn tokenizer in JavaScript, written from the `steps` of an exported vocabulary.json.
//
//   node examples/onnx_tokenizer.mjs onnx/vocabulary.json     # runs the file's own tests
//
// In a program: `const encode = makeEncoder(vocabulary)`, then give `encode(text)` to model.onnx.

import {readFileSync} from "node:fs";
import {pathToFileURL} from "node:url";

const asMap = (object) => new Map(Object.entries(object));

function inRanges(ranges) {
  const spelled = ranges.map((range) => range.map((code) => `\\u{${code.toString(16)}}`).join("-"));
  return `[${spelled.join("")}]`;
}

function makeSplitter({spaces, letters, folds}) {
  const space = inRanges(spaces), letter = inRanges(letters), folded = asMap(folds);
  const apostrophes = Object.keys(folds).filter((character) => folds[character] === "'").join("");
  const visible = `[^${space.slice(1)}`, isSpace = new RegExp(space, "u");
  const rules = {
    char: new RegExp(visible, "gu"),
    whitespace: new RegExp(`${visible}+`, "gu"),
    english: new RegExp(`${letter}+|(?<=${letter})['${apostrophes}]${letter}*|${visible}`, "gu"),
  };
  return {
    split: (text, rule) => [...text.matchAll(rules[rule])],
    fold: (text) => [...text].map((c) => isSpace.test(c) ? " " : folded.get(c) ?? c).join(""),
  };
}

function* pieces(text, ends) {
  const characters = [...text];
  for (let start = 0, size; start < characters.length; start += size) {
    const ahead = characters.slice(start, start + 401);
    size = ahead.length <= 400 ? ahead.length : ahead.findLastIndex((c) => ends.includes(c)) + 1;
    if (ahead.length > 400 && size < 2) size = 400;
    yield ahead.slice(0, size).join("");
  }
}

// Splits by a pattern with one group, and hands its matches and the rest to their own functions.
const alternate = (text, pattern, inside, outside) =>
  text.split(pattern).flatMap((part, n) => part ? (n % 2 ? inside : outside)(part) : []);

function makeJieba(jieba) {
  const counts = asMap(jieba.counts), alwaysSplit = new Set(jieba.always_split);
  const longest = [...counts.keys()].reduce((most, word) => Math.max(most, word.length), 1);

  function likeliestWords(block) {
    const best = {[block.length]: {total: 0}};
    for (let start = block.length - 1; start >= 0; start--) {
      const consider = (end, count) => {
        const total = jieba.scores[count] + best[end].total;
        if (!best[start] || total >= best[start].total) best[start] = {total, end};
      };
      for (let end = start + 1; end <= Math.min(block.length, start + longest); end++)
        if (counts.has(block.slice(start, end))) consider(end, counts.get(block.slice(start, end)));
      if (!best[start]) consider(start + 1, 1);
    }
    const words = [];
    for (let at = 0; at < block.length; at = best[at].end) words.push(block.slice(at, best[at].end));
    return words;
  }

  function taggedWords(run) {
    const tags = ["B", "E", "M", "S"], emission = (tag, c) => jieba.emission[tag][c] ?? -3.14e100;
    const bestOf = (paths) => paths.reduce((a, b) => b.total >= a.total ? b : a);
    let paths = tags.map((tag) => ({tag, all: tag, total: jieba.start[tag] + emission(tag, run[0])}));
    for (const character of run.slice(1))
      paths = tags.map((tag) => bestOf(
        paths.filter((path) => tag in jieba.transition[path.tag]).map((path) => ({
          tag, all: path.all + tag,
          total: path.total + jieba.transition[path.tag][tag] + emission(tag, character),
        }))));
    const {all} = bestOf(paths.filter((path) => "ES".includes(path.tag)));
    return [...all.matchAll(/[BM]*[ES]/g)]
      .map((match) => run.slice(match.index, match.index + match[0].length))
      .flatMap((word) => alwaysSplit.has(word) ? [...word] : [word]);
  }

  function recut(singles) {
    if (singles.length < 2 || counts.has(singles)) return [...singles];
    const others = (text) => text.split(/([a-zA-Z0-9]+(?:\.[0-9]+)?%?)/).filter(Boolean);
    return alternate(singles, /([\u4e00-\u9fd5]+)/, taggedWords, others);
  }

  function blockWords(block) {
    const words = [];
    let singles = "";
    for (const word of likeliestWords(block)) {
      if (word.length > 1) words.push(...recut(singles), word);
      singles = word.length > 1 ? "" : singles + word;
    }
    return [...words, ...recut(singles)];
  }

  return (piece) =>
    alternate(piece, /([\u4e00-\u9fd5a-zA-Z0-9+#&._%-]+)/, blockWords, (other) => [...other]);
}

// Gives a text's syllables, with `other(run)` in the place of each run that is not Chinese.
function makeSpeller({chinese, characters, phrases}) {
  const runs = new RegExp(`(${inRanges(chinese)}+)`, "u"), starts = new Set();
  for (const phrase of Object.keys(phrases))
    [...phrase].reduce((start, character) => (starts.add(start + character), start + character), "");
  const alone = (character) => characters[character] ?? character;

  function spell(text) {
    const run = [...text], syllables = [];
    for (let at = 0; at < run.length; at = syllables.length) {
      let found, start = "", end = at;
      while (end < run.length && starts.has(start + run[end])) {
        start += run[end++];
        found = phrases[start] ?? found;
      }
      syllables.push(...found ?? [alone(run[at])]);
    }
    return syllables;
  }

  return (text, other) => alternate(text, runs, spell, other);
}

function makePinyinWords(pinyin, {split, fold}) {
  const spell = makeSpeller(pinyin);
  return (piece) => {
    const syllables = spell(piece, (other) => [...other]);
    return split(piece, "english").map((match) => {
      const syllable = syllables[[...piece.slice(0, match.index)].length];
      return syllable === [...match[0]][0] ? fold(match[0]) : syllable;
    });
  };
}

function makeSegmenter(vocabulary, splitter, cut) {
  const {tokenizer} = vocabulary;
  if (tokenizer === "jieba") return makeJieba(vocabulary.jieba);
  if (tokenizer === "pinyin") return makePinyinWords(vocabulary.pinyin, splitter);
  if (!cut) throw new Error(`the tokenizer ${tokenizer} needs a function from a piece to its words`);
  const white = new RegExp(`[${vocabulary.white_space}]+`);
  const joined = (word) => word.split(white).filter(Boolean).join("_");
  return tokenizer === "custom" ? (piece) => cut(piece).map(joined) : cut;
}

function makeTokenEncoder(vocabulary, cut) {
  const {tokens, pairs, normalization, piece_ends: ends} = vocabulary;
  const splitter = makeSplitter(vocabulary.unicode), dropped = new Set(vocabulary.folded_stop_words);
  const words = ends && makeSegmenter(vocabulary, splitter, cut);
  const tokenIds = new Map(tokens.map((token, id) => [token, id]));
  const pairIds = new Map(pairs.map((pair, n) => [`${pair}`, tokens.length + n]));
  return (text) => {
    if (normalization) text = text.normalize(normalization);
    if (words) text = [...pieces(text, ends)].flatMap((piece) => words(piece)).join(" ");
    return splitter.split(text, words ? "whitespace" : vocabulary.tokenizer)
      .map((match) => splitter.fold(match[0]))
      .filter((token) => !dropped.has(token))
      .slice(0, vocabulary.max_length)
      .map((token) => tokenIds.get(token) ?? vocabulary.unknown_id)
      .map((id, place, ids) => pairIds.get(`${id},${ids[place + 1]}`) ?? id);
  };
}

function makeCharacterEncoder({characters: {alphabet, pinyin: style, lowercase}, pinyin, max_length}) {
  const spell = style && makeSpeller(pinyin), symbols = [...alphabet];
  return (text) => {
    text = text.normalize("NFKC");
    if (spell) text = spell(text, (other) => [other]).join(style === "tones" ? " " : "");
    if (lowercase) text = text.toLowerCase();
    const ids = [...text].slice(0, max_length).map((character) => symbols.indexOf(character) + 1);
    return ids.slice(0, ids.findLastIndex(Boolean) + 1);
  };
}

/** A function from a text to its ids. `cut` is needed only for rjieba or a tokenizer of your own. */
export function makeEncoder(vocabulary, cut) {
  return (vocabulary.characters ? makeCharacterEncoder : makeTokenEncoder)(vocabulary, cut);
}

if (process.argv[1] && import.meta.url === pathToFileURL(process.argv[1]).href) {
  const vocabulary = JSON.parse(readFileSync(process.argv[2], "utf-8"));
  const encode = makeEncoder(vocabulary), {tests} = vocabulary;
  const failed = tests.filter(({text, ids}) => `${encode(text)}` !== `${ids}`);
  for (const {text} of failed) console.log(`Wrong ids for ${JSON.stringify(text)}`);
  console.log(`${tests.length - failed.length} of ${tests.length} texts give the right ids`);
  process.exitCode = failed.length ? 1 : 0;
}
