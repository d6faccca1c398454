// Texts to token ids, straight from Python's string buffers.
// fastcnn/text/lexicon.py has the same two classes in Python and documents them. What counts as
// a letter, and how a character is folded, is decided only there: `describe` is asked once per
// code point.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

namespace py = pybind11;

namespace {

using Ids = py::array_t<int32_t, py::array::c_style>;

constexpr int32_t kUnknown = 1;
constexpr int32_t kSkipped = -1;
constexpr int32_t kAbsent = -2;

// Open addressing with linear probing over 64-bit keys, at most half full.
class IdTable {
 public:
  // `same` tells apart entries whose keys collide.
  template <typename Same>
  int32_t find(uint64_t key, Same same) const {
    for (size_t i = home(key);; i = (i + 1) & (slots_.size() - 1)) {
      const Slot& slot = slots_[i];
      if (slot.id == kAbsent || (slot.key == key && same(slot.id))) return slot.id;
    }
  }

  void prefetch(uint64_t key) const { __builtin_prefetch(&slots_[home(key)]); }

  void insert(uint64_t key, int32_t id) {
    if (++count_ * 2 > slots_.size()) {
      std::vector<Slot> old(slots_.size() * 2);
      old.swap(slots_);
      --shift_;
      for (const Slot& slot : old)
        if (slot.id != kAbsent) place(slot);
    }
    place({key, id});
  }

 private:
  struct Slot {
    uint64_t key = 0;
    int32_t id = kAbsent;
  };

  size_t home(uint64_t key) const { return (key * 0x9E3779B97F4A7C15ull) >> shift_; }

  void place(const Slot& slot) {
    size_t i = home(slot.key);
    while (slots_[i].id != kAbsent) i = (i + 1) & (slots_.size() - 1);
    slots_[i] = slot;
  }

  std::vector<Slot> slots_ = std::vector<Slot>(16);
  int shift_ = 60;
  size_t count_ = 0;
};

// Calls `visit(code points, count)` with the string's own 1-, 2- or 4-byte buffer.
template <typename Visit>
void with_code_points(py::handle text, Visit visit) {
  PyObject* object = text.ptr();
  if (!PyUnicode_Check(object))
    throw py::type_error(std::string("a text must be a str, not ") + Py_TYPE(object)->tp_name);
#if PY_VERSION_HEX < 0x030C0000
  if (PyUnicode_READY(object) < 0) throw py::error_already_set();
#endif
  const size_t size = PyUnicode_GET_LENGTH(object);
  switch (PyUnicode_KIND(object)) {
    case PyUnicode_1BYTE_KIND: return visit(PyUnicode_1BYTE_DATA(object), size);
    case PyUnicode_2BYTE_KIND: return visit(PyUnicode_2BYTE_DATA(object), size);
    default: return visit(PyUnicode_4BYTE_DATA(object), size);
  }
}

class Lexicon {
 public:
  Lexicon(const py::list& tokens, const py::list& skipped, const std::string& rule,
          py::function describe, bool grow)
      : rule_(rule == "char" ? kCharacters : rule == "english" ? kWords : kWhitespace),
        describe_(std::move(describe)),
        grow_(grow) {
    // Skipped tokens take the first entries, so that an entry's id is its index less their count.
    skipped_count_ = static_cast<int32_t>(skipped.size());
    for (const py::list& list : {skipped, tokens})
      for (py::handle token : list)
        with_code_points(token, [&](auto* data, size_t size) { add({data, data + size}); });
  }

  py::tuple lookup(const py::iterable& texts, size_t limit) {
    std::vector<int32_t> ids, lengths;
    for (py::handle text : texts) {
      const size_t before = ids.size();
      with_code_points(text, [&](auto* data, size_t size) { split(data, size, limit, ids); });
      lengths.push_back(static_cast<int32_t>(ids.size() - before));
    }
    return py::make_tuple(Ids(ids.size(), ids.data()), Ids(lengths.size(), lengths.data()));
  }

  py::list tokens() const {
    py::list result;
    for (size_t i = skipped_count_; i < entries_.size(); ++i) {
      PyObject* token =
          PyUnicode_FromKindAndData(PyUnicode_4BYTE_KIND, entries_[i].data(), entries_[i].size());
      if (!token) throw py::error_already_set();
      result.append(py::reinterpret_steal<py::str>(token));
    }
    return result;
  }

 private:
  enum Rule { kCharacters, kWords, kWhitespace };
  enum Kind : char { kUnseen = 0, kSpace = ' ', kLetter = 'w', kApostrophe = '\'' };

  struct Character {
    uint32_t folded : 24;
    uint32_t kind : 8;
    int32_t id;  // as a token on its own; kAbsent until it has been one
  };

  static uint64_t hash(const std::u32string& token) {
    uint64_t value = 0xCBF29CE484222325ull;
    for (char32_t c : token) value = (value ^ c) * 0x100000001B3ull;
    return value;
  }

  int32_t add(const std::u32string& token) {
    const auto entry = static_cast<int32_t>(entries_.size());
    entries_.push_back(token);
    table_.insert(hash(token), entry);
    return entry;
  }

  int32_t id_of(const std::u32string& token) {
    int32_t entry = table_.find(hash(token), [&](int32_t i) { return entries_[i] == token; });
    if (entry == kAbsent) {
      if (!grow_) return kUnknown;
      entry = add(token);
    }
    return entry < skipped_count_ ? kSkipped : entry - skipped_count_;
  }

  // By value: `describe` runs Python, so another thread may resize the cache meanwhile.
  Character character(uint32_t code) {
    if (code < characters_.size() && characters_[code].kind != kUnseen) return characters_[code];
    return learn(code);
  }

  __attribute__((noinline)) Character learn(uint32_t code) {
    const py::tuple answer = describe_(code);
    const Character result{answer[0].cast<uint32_t>(), answer[1].cast<uint32_t>(), kAbsent};
    if (code >= characters_.size()) characters_.resize((code | 0xFFF) + 1);
    return characters_[code] = result;
  }

  template <typename Unit>
  void split(const Unit* text, size_t size, size_t limit, std::vector<int32_t>& ids) {
    std::u32string token;
    for (size_t i = 0, count = 0; i < size && count < limit;) {
      const size_t start = i++;
      const Character first = character(text[start]);
      if (first.kind == kSpace) continue;
      const bool starts_run =
          rule_ == kWhitespace ||
          (rule_ == kWords &&
           (first.kind == kLetter ||
            (first.kind == kApostrophe && start && character(text[start - 1]).kind == kLetter)));
      int32_t id = first.id;
      if (starts_run) {
        token.assign(1, first.folded);
        for (; i < size; ++i) {
          const Character next = character(text[i]);
          if (rule_ == kWords ? next.kind != kLetter : next.kind == kSpace) break;
          token.push_back(next.folded);
        }
        id = id_of(token);
      } else if (id == kAbsent) {
        id = characters_[text[start]].id = id_of(std::u32string(1, first.folded));
      }
      if (id == kSkipped) continue;
      ids.push_back(id);
      ++count;
    }
  }

  const Rule rule_;
  const py::function describe_;
  const bool grow_;
  int32_t skipped_count_;
  std::vector<std::u32string> entries_;
  IdTable table_;
  std::vector<Character> characters_;
};

class PairTable {
 public:
  PairTable(const Ids& pairs, int32_t first_id) {
    if (pairs.ndim() != 2 || pairs.shape(1) != 2)
      throw std::invalid_argument("pairs must have shape [count, 2]");
    for (py::ssize_t i = 0; i < pairs.shape(0); ++i)
      table_.insert(key(pairs.data(i, 0)), first_id + static_cast<int32_t>(i));
  }

  Ids merge(const Ids& ids, const Ids& lengths) const {
    constexpr py::ssize_t kPrefetchDistance = 16;
    const py::ssize_t size = ids.size();
    Ids merged(size, ids.data());
    const int32_t* in = ids.data();
    int32_t* out = merged.mutable_data();
    py::ssize_t start = 0;
    for (py::ssize_t row = 0; row < lengths.size(); ++row) {
      const py::ssize_t end = start + lengths.data()[row];
      if (end < start || end > size) throw std::invalid_argument("lengths do not fit the ids");
      for (py::ssize_t i = start; i + 1 < end; ++i) {
        if (i + kPrefetchDistance + 1 < size) table_.prefetch(key(in + i + kPrefetchDistance));
        const int32_t id = table_.find(key(in + i), [](int32_t) { return true; });
        out[i] = id == kAbsent ? in[i] : id;
      }
      start = end;
    }
    return merged;
  }

 private:
  static uint64_t key(const int32_t* pair) {
    return uint64_t{static_cast<uint32_t>(pair[0])} << 32 | static_cast<uint32_t>(pair[1]);
  }

  IdTable table_;
};

}  // namespace

PYBIND11_MODULE(_text, module) {
  py::class_<Lexicon>(module, "Lexicon")
      .def(py::init<const py::list&, const py::list&, const std::string&, py::function, bool>())
      .def("lookup", &Lexicon::lookup)
      .def("tokens", &Lexicon::tokens);
  py::class_<PairTable>(module, "PairTable")
      .def(py::init<const Ids&, int32_t>())
      .def("merge", &PairTable::merge);
}
