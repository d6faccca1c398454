// Python's strings, and the lexicon that reads them in place.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include "core/predict/lexicon.h"

namespace fastcnn::python {

namespace py = pybind11;

template <class T>
using Array = py::array_t<T, py::array::c_style>;

// The string's own buffer, which is valid for as long as the string lives.
inline TextView view_of(py::handle text) {
  PyObject* object = text.ptr();
  if (!PyUnicode_Check(object)) {
    throw py::type_error(std::string("a text must be a str, not ") + Py_TYPE(object)->tp_name);
  }
#if PY_VERSION_HEX < 0x030C0000
  if (PyUnicode_READY(object) < 0) throw py::error_already_set();
#endif
  return {PyUnicode_DATA(object), PyUnicode_GET_LENGTH(object), int(PyUnicode_KIND(object))};
}

inline std::vector<TextView> views_of(const py::tuple& texts) {
  std::vector<TextView> views;
  views.reserve(texts.size());
  for (const py::handle text : texts) views.push_back(view_of(text));
  return views;
}

// A lexicon that asks `lexicon.describe` about characters.
class DescribedLexicon : public Lexicon {
 public:
  DescribedLexicon(const py::list& tokens, const py::list& skipped, const std::string& rule,
                   py::function describe, bool grows)
      : Lexicon(views_of(py::tuple(tokens)), views_of(py::tuple(skipped)),
                rule == "char"      ? Rule::characters
                : rule == "english" ? Rule::words
                                    : Rule::whitespace,
                grows),
        describe_(std::move(describe)) {}

  // Afterwards `split` takes the text, unless it is asked to watch for composing.
  void learn_characters(TextView text) {
    text.visit([&](auto* codes) {
      for (int64_t i = 0; i < text.size; ++i) {
        if (!is_described(codes[i])) learn(codes[i]);
      }
    });
  }

  py::tuple lookup(const py::iterable& texts, int64_t limit) {
    std::vector<int32_t> ids, lengths;
    for (const py::handle text : texts) {
      const size_t before = ids.size();
      const TextView view = view_of(text);
      while (!split(view, limit, false, ids)) learn_characters(view);
      lengths.push_back(static_cast<int32_t>(ids.size() - before));
    }
    return py::make_tuple(Array<int32_t>(ids.size(), ids.data()),
                          Array<int32_t>(lengths.size(), lengths.data()));
  }

  py::list tokens() const {
    py::list result;
    for (int64_t id = 0; id < size(); ++id) {
      PyObject* text =
          PyUnicode_FromKindAndData(PyUnicode_4BYTE_KIND, token(id).data(), token(id).size());
      if (!text) throw py::error_already_set();
      result.append(py::reinterpret_steal<py::str>(text));
    }
    return result;
  }

 private:
  void learn(uint32_t code) {
    const auto [folded, kind, may_compose] =
        describe_(code).cast<std::tuple<uint32_t, uint32_t, bool>>();
    describe(code, folded,
             kind == ' '    ? kSpace
             : kind == 'w'  ? kLetter
             : kind == '\'' ? kApostrophe
                            : kOther,
             may_compose);
  }

  const py::function describe_;
};

inline PairTable make_pair_table(const Array<int32_t>& pairs, int32_t first_id) {
  if (pairs.ndim() != 2 || pairs.shape(1) != 2) {
    throw std::invalid_argument("pairs must have shape [count, 2]");
  }
  return {pairs.data(), pairs.shape(0), first_id};
}

inline Array<int32_t> merge_pairs(const PairTable& pairs, const Array<int32_t>& ids,
                                  const Array<int32_t>& lengths) {
  Array<int32_t> merged(ids.size(), ids.data());
  for (py::ssize_t row = 0, start = 0; row < lengths.size(); start += lengths.data()[row++]) {
    const int32_t length = lengths.data()[row];
    if (length < 0 || start + length > ids.size()) {
      throw std::invalid_argument("lengths do not fit the ids");
    }
    pairs.merge(ids.data() + start, length, merged.mutable_data() + start);
  }
  return merged;
}

}  // namespace fastcnn::python
