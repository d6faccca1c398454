#include "core/predict/lexicon.h"

#include <new>

namespace fastcnn {
namespace {

constexpr int32_t kUnknown = 1, kSkipped = -1;
constexpr size_t kCodePoints = 0x110000;
constexpr uint64_t kHashed = uint64_t{1} << 63;

// Up to nine ASCII characters are their own key, which spares comparing the token. Any other's key
// is a hash, marked with kHashed.
inline uint64_t key_of(std::u32string_view token) {
  uint64_t packed = 0, hash = 0;
  uint32_t high_bits = 0;
  for (const char32_t c : token) {
    packed = packed << 7 | c;
    hash = hash * 1'114'117 + c;
    high_bits |= c | (c - 1);  // NUL counts too: it would vanish from the front of `packed`
  }
  return high_bits < 128 && token.size() <= 9 ? packed : hash | kHashed;
}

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

int32_t Lexicon::add(std::u32string_view token) {
  const auto index = static_cast<int32_t>(token_ends_.size() - 1);
  letters_ += token;
  token_ends_.push_back(letters_.size());
  entries_.insert(key_of(token), index);
  return index;
}

inline int32_t Lexicon::id_of(std::u32string_view token) {
  const uint64_t key = key_of(token);
  int32_t index = entries_.find(key, [&](int32_t i) { return key < kHashed || entry(i) == token; });
  if (index == IdTable::kAbsent) {
    if (!grows_) return kUnknown;
    index = add(token);
  }
  return index < skipped_count_ ? kSkipped : index - skipped_count_;
}

template <class Unit>
bool Lexicon::split(const Unit* text, int64_t size, int64_t limit, bool needs_composing,
                    std::vector<int32_t>& ids) {
  const auto is_usable = [&](Character c) {
    return c.kind != kUndescribed && !(c.may_compose && needs_composing);
  };
  char32_t short_token[64];
  std::u32string long_token;
  int64_t i = 0;
  for (int64_t count = 0; i < size && count < limit;) {
    const int64_t start = i++;
    Character first = character(text[start]);
    if (!is_usable(first)) return false;
    if (first.kind == kSpace) continue;
    const bool starts_run =
        rule_ == Rule::whitespace ||
        (rule_ == Rule::words &&
         (first.kind == kLetter ||
          (first.kind == kApostrophe && start && character(text[start - 1]).kind == kLetter)));
    int32_t id = first.id;
    if (starts_run) {
      short_token[0] = first.folded;
      for (; i < size; ++i) {
        const Character next = character(text[i]);
        if (!is_usable(next)) return false;
        if (rule_ == Rule::words ? next.kind != kLetter : next.kind == kSpace) break;
        short_token[(i - start) % std::size(short_token)] = next.folded;
      }
      std::u32string_view token(short_token, std::min<size_t>(i - start, std::size(short_token)));
      if (token.size() < size_t(i - start)) {
        long_token.clear();
        for (int64_t at = start; at < i; ++at) long_token += character(text[at]).folded;
        token = long_token;
      }
      id = id_of(token);
    } else if (id == IdTable::kAbsent) {
      short_token[0] = first.folded;
      id = first.id = id_of({short_token, 1});
      characters_[text[start]].store(first, std::memory_order_relaxed);
    }
    if (id == kSkipped) continue;
    ids.push_back(id);
    ++count;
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
