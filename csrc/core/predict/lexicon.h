// Texts to token ids. fastcnn/text/lexicon.py has the same two classes in Python, and their rules.
//
// The core has no Unicode tables. Its caller describes each character once, when a text first
// holds it, so that what counts as a letter is decided in one place.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "core/predict/id_table.h"

namespace fastcnn {

// Code points of 1, 2 or 4 bytes each, as Python stores a string.
struct TextView {
  const void* data;
  int64_t size;
  int unit;

  // Calls `visit` with a pointer of the right type.
  template <class Visit>
  auto visit(const Visit& visit) const {
    if (unit == 1) return visit(static_cast<const uint8_t*>(data));
    if (unit == 2) return visit(static_cast<const uint16_t*>(data));
    return visit(static_cast<const uint32_t*>(data));
  }
};

// Numbers tokens. Unless it grows, any threads may split texts while another describes characters.
class Lexicon {
 public:
  enum class Rule { characters, words, whitespace };
  enum Kind : uint8_t { kUndescribed, kSpace, kLetter, kApostrophe, kOther };

  // A token's id is its place in `tokens`. If it `grows`, new tokens are appended to those.
  Lexicon(const std::vector<TextView>& tokens, const std::vector<TextView>& skipped, Rule rule,
          bool grows);

  bool is_described(uint32_t code) const { return character(code).kind != kUndescribed; }

  // `may_compose` says that Unicode's NFC could change the character, or join it to the one before.
  void describe(uint32_t code, uint32_t folded, Kind kind, bool may_compose);

  // Appends the ids of the first `limit` tokens. It appends none and returns false if it meets a
  // character that is not described or, with `needs_composing`, one that may compose.
  bool split(TextView text, int64_t limit, bool needs_composing, std::vector<int32_t>& ids);

  int64_t size() const { return token_ends_.size() - 1 - skipped_count_; }
  std::u32string_view token(int64_t id) const { return entry(id + skipped_count_); }

 private:
  struct alignas(8) Character {
    uint32_t folded : 24;
    uint32_t kind : 7;
    uint32_t may_compose : 1;
    int32_t id;  // as a token on its own; IdTable::kAbsent until it has been one
  };

  Character character(uint32_t code) const {
    return characters_[code].load(std::memory_order_relaxed);
  }
  std::u32string_view entry(int64_t index) const {
    return {letters_.data() + token_ends_[index], token_ends_[index + 1] - token_ends_[index]};
  }
  int32_t add(std::u32string_view token);
  void remember_id(uint32_t code, int32_t id);
  template <class Unit>
  int32_t id_of(const Unit* token, int64_t length, uint64_t key);
  template <class Unit>
  bool split(const Unit* text, int64_t size, int64_t limit, bool needs_composing,
             std::vector<int32_t>& ids);

  const Rule rule_;
  const bool grows_;
  const int32_t skipped_count_;  // they take the first entries, and the tokens follow
  std::u32string letters_;       // every entry, end to end
  std::vector<size_t> token_ends_{0};
  IdTable entries_;
  // By code point. Only the pages that are written take memory.
  std::unique_ptr<std::atomic<Character>[], decltype(&std::free)> characters_;
};

// Numbers pairs of ids.
class PairTable {
 public:
  // `pairs` is [count, 2].
  PairTable(const int32_t* pairs, int64_t count, int32_t first_id);

  // Copies one text's ids, but where an id starts a known pair, writes the pair's.
  template <class Id>
  void merge(const int32_t* ids, int64_t count, Id* merged) const {
    constexpr int64_t ahead = 16;
    for (int64_t i = 0; i < std::min(ahead, count - 1); ++i) table_.prefetch(key(ids + i));
    for (int64_t i = 0; i + 1 < count; ++i) {
      if (i + ahead + 1 < count) table_.prefetch(key(ids + i + ahead));
      const int32_t id = table_.find(key(ids + i), [](int32_t) { return true; });
      merged[i] = id == IdTable::kAbsent ? ids[i] : id;
    }
    if (count) merged[count - 1] = ids[count - 1];
  }

 private:
  static uint64_t key(const int32_t* pair) {
    return uint64_t{static_cast<uint32_t>(pair[0])} << 32 | static_cast<uint32_t>(pair[1]);
  }

  IdTable table_;
};

}  // namespace fastcnn
