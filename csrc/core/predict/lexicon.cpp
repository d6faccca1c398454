#include "core/predict/lexicon.h"

#include <new>

namespace fastcnn {
namespace {

constexpr int32_t kUnknown = 1, kSkipped = -1;
constexpr size_t kCodePoints = 0x110000;
constexpr uint64_t kHashed = uint64_t{1} << 63;

// A token's key, built a character at a time. Up to nine ASCII characters are their own key, which
// spares comparing the token. Any other's key is a hash, marked with kHashed.
class Key {
 public:
  void add(uint32_t code) {
    packed_ = packed_ << 7 | code;
    hash_ = hash_ * 1'114'117 + code;
    high_bits_ |= code | (code - 1);  // NUL counts too: it would vanish from the front of `packed_`
  }
  uint64_t value(size_t length) const {
    return high_bits_ < 128 && length <= 9 ? packed_ : hash_ | kHashed;
  }

 private:
  uint64_t packed_ = 0, hash_ = 0;
  uint32_t high_bits_ = 0;
};

}  // namespace

Lexicon::Lexicon(const std::vector<TextView>& tokens, const std::vector<TextView>& skipped,
                 Rule rule, bool grows)
    : rule_(rule),
      grows_(grows),
      skipped_count_(skipped.size()),
      entries_(tokens.size() + skipped.size()),
      characters_(static_cast<std::atomic<Character>*>(std::calloc(kCodePoints, sizeof(Character))),
                  std::free) {
  static_assert(std::atomic<Character>::is_always_lock_free);
  if (!characters_) throw std::bad_alloc();
  std::u32string token;
  for (const auto* list : {&skipped, &tokens}) {
    for (const TextView& view : *list) {
      token.resize(view.size);
      view.visit([&](auto* data) { std::copy_n(data, view.size, token.begin()); });
      add(token);
    }
  }
}

void Lexicon::describe(uint32_t code, uint32_t folded, Kind kind, bool may_compose) {
  characters_[code].store({folded, kind, may_compose, IdTable::kAbsent}, std::memory_order_relaxed);
}

void Lexicon::remember_id(uint32_t code, int32_t id) {
  Character known = character(code);
  if (known.id == id) return;  // a write would take the cache line from the other threads
  known.id = id;
  characters_[code].store(known, std::memory_order_relaxed);
}

int32_t Lexicon::add(std::u32string_view token) {
  const auto index = static_cast<int32_t>(token_ends_.size() - 1);
  letters_ += token;
  token_ends_.push_back(letters_.size());
  Key key;
  for (const char32_t code : token) key.add(code);
  entries_.insert(key.value(token.size()), index);
  return index;
}

template <class Unit>
int32_t Lexicon::id_of(const Unit* token, int64_t length, uint64_t key) {
  const auto is_folded = [&](Unit code, char32_t folded) {
    return character(code).folded == folded;
  };
  int32_t index = entries_.find(key, [&](int32_t i) {
    return key < kHashed ||
           std::equal(token, token + length, entry(i).begin(), entry(i).end(), is_folded);
  });
  if (index == IdTable::kAbsent) {
    if (!grows_) return kUnknown;
    std::u32string folded;
    for (int64_t i = 0; i < length; ++i) folded += character(token[i]).folded;
    index = add(folded);
  }
  return index < skipped_count_ ? kSkipped : index - skipped_count_;
}

template <class Unit>
bool Lexicon::split(const Unit* text, int64_t size, int64_t limit, bool needs_composing,
                    std::vector<int32_t>& ids) {
  const auto is_usable = [&](Character c) {
    return c.kind != kUndescribed && !(c.may_compose && needs_composing);
  };
  const Rule rule = rule_;
  // A few tokens are found before any is looked up, so that their cache misses overlap.
  struct Token {
    int64_t start, length;
    uint64_t key;
    int32_t id;
  } found[32];
  int64_t i = 0;
  for (int64_t wanted = limit; i < size && wanted > 0;) {
    Token* end = found;
    for (const Token* full = found + std::min<int64_t>(std::size(found), wanted);
         i < size && end < full;) {
      const int64_t start = i++;
      const Character first = character(text[start]);
      if (!is_usable(first)) return false;
      if (first.kind == kSpace) continue;
      const bool starts_run =
          rule == Rule::whitespace ||
          (rule == Rule::words &&
           (first.kind == kLetter ||
            (first.kind == kApostrophe && start && character(text[start - 1]).kind == kLetter)));
      if (!starts_run && first.id != IdTable::kAbsent) {
        end++->id = first.id;
        continue;
      }
      Key key;
      key.add(first.folded);
      for (; starts_run && i < size; ++i) {
        const Character next = character(text[i]);
        if (!is_usable(next)) return false;
        if (rule == Rule::words ? next.kind != kLetter : next.kind == kSpace) break;
        key.add(next.folded);
      }
      *end = {start, i - start, key.value(i - start), IdTable::kAbsent};
      entries_.prefetch(end++->key);
    }
    for (Token* token = found; token < end; ++token) {
      if (token->id == IdTable::kAbsent) {
        token->id = id_of(text + token->start, token->length, token->key);
        if (token->length == 1) remember_id(text[token->start], token->id);
      }
      if (token->id == kSkipped) continue;
      ids.push_back(token->id);
      --wanted;
    }
  }
  return i == size || is_usable(character(text[i]));  // which could join the last one read
}

bool Lexicon::split(TextView text, int64_t limit, bool needs_composing, std::vector<int32_t>& ids) {
  const size_t before = ids.size();
  const bool is_done =
      text.visit([&](auto* data) { return split(data, text.size, limit, needs_composing, ids); });
  if (!is_done) ids.resize(before);
  return is_done;
}

PairTable::PairTable(const int32_t* pairs, int64_t count, int32_t first_id) : table_(count) {
  for (int64_t i = 0; i < count; ++i) table_.insert(key(pairs + 2 * i), first_id + int32_t(i));
}

}  // namespace fastcnn
