// fastcnn._runtime: the core's lexicon and predictor for Python, without torch. The arrays' shapes
// are checked in Python.
#include "core/predict/predictor.h"
#include "gil.h"
#include "text.h"
#include "training.h"

namespace fastcnn::python {
namespace {

// Does the part of a prediction that needs the interpreter, and lets go of it for the rest.
class BoundPredictor {
 public:
  // `compose` is None if texts are taken as they come. Each layer is (weight, bias, padding).
  BoundPredictor(const py::object& lexicon, const py::object& pairs, py::object compose,
                 int64_t max_length, const py::object& table, const py::list& layers,
                 const py::object& class_weight, const py::object& class_bias,
                 const py::object& linear_weight, const py::object& prior, int64_t memory_budget)
      : borrowed_{lexicon, pairs},
        lexicon_(lexicon.cast<DescribedLexicon&>()),
        compose_(std::move(compose)),
        predictor_(best_level(),
                   {&lexicon_, pairs.cast<const PairTable*>(), max_length, size(table, 0),
                    size(table, 1), size(class_bias, 0), vectors(table), filters(layers),
                    borrow<float>(class_weight), borrow<float>(class_bias),
                    linear_term(linear_weight, prior)},
                   memory_budget) {}

  // The logits, and how many texts were cut.
  py::tuple logits(const py::object& sequence, int64_t threads) const {
    const py::tuple texts(sequence);  // keeps them alive, whatever another thread does to the list
    const int64_t classes = predictor_.layout().classes;
    Array<float> logits({py::ssize_t(texts.size()), py::ssize_t(classes)});
    const auto [cut, refused] = score(texts, !compose_.is_none(), threads, logits.mutable_data());
    if (refused.empty()) return py::make_tuple(logits, cut);

    // These hold a character that is new, or that may compose.
    py::tuple prepared(refused.size());
    for (size_t i = 0; i < refused.size(); ++i) {
      const py::object text = texts[refused[i]];
      lexicon_.learn_characters(view_of(text));
      prepared[i] = compose_.is_none() ? text : compose_(text);
      lexicon_.learn_characters(view_of(prepared[i]));
    }
    std::vector<float> rest(refused.size() * classes);
    const int64_t more_cut = score(prepared, false, threads, rest.data()).cut;
    for (size_t i = 0; i < refused.size(); ++i) {
      std::copy_n(&rest[i * classes], classes, logits.mutable_data(refused[i]));
    }
    return py::make_tuple(logits, cut + more_cut);
  }

  py::tuple winning_windows(const Array<int32_t>& ids) const {
    const py::ssize_t texts = ids.shape(0), length = ids.shape(1);
    const py::ssize_t classes = predictor_.layout().classes, filters = predictor_.layout().features;
    Array<float> logits({texts, classes}), features({texts, filters});
    Array<int32_t> windows({texts, filters});
    {
      const WithoutGil unlocked;
      predictor_.winning_windows(ids.data(), texts, length, logits.mutable_data(),
                                 features.mutable_data(), windows.mutable_data());
    }
    return py::make_tuple(logits, features, windows);
  }

  int64_t tabulated_rows() const { return predictor_.tabulated_rows(); }

 private:
  Predictor::Outcome score(const py::tuple& texts, bool needs_composing, int64_t threads,
                           float* logits) const {
    const std::vector<TextView> views = views_of(texts);
    const WithoutGil unlocked;
    return predictor_.logits(views, needs_composing, Threads(threads), logits);
  }

  static int64_t size(const py::object& array, int axis) {
    return py::tuple(array.attr("shape"))[axis].cast<int64_t>();
  }

  // An array's data, which stays valid for as long as this object lives.
  template <class T>
  const T* borrow(const py::object& object) {
    const Array<T> array(object);
    borrowed_.push_back(array);
    return array.data();
  }

  decltype(Predictor::Model::vectors) vectors(const py::object& table) {
    if (py::isinstance<py::array>(table)) return borrow<float>(table);
    return CompressedTable{borrow<uint8_t>(table.attr("grades")),
                           borrow<uint8_t>(table.attr("bits")),
                           borrow<float>(table.attr("steps")),
                           borrow<float>(table.attr("scales")),
                           borrow<int64_t>(table.attr("starts")),
                           borrow<uint8_t>(table.attr("codes")),
                           borrow<int32_t>(table.attr("firsts")),
                           lexicon_.size(),
                           size(table, 1)};
  }

  LinearTerm linear_term(const py::object& weight, const py::object& prior) {
    if (weight.is_none()) return {};
    return {borrow<float>(weight), borrow<float>(prior), size(prior, 0)};
  }

  std::vector<Filters<float>> filters(const py::list& layers) {
    std::vector<Filters<float>> result;
    for (const py::handle layer : layers) {
      const auto [weight, bias, padding] = layer.cast<std::tuple<py::object, py::object, int>>();
      add_layer(result, {borrow<float>(weight), borrow<float>(bias), size(weight, 0),
                         size(weight, 1), padding, padding, false});
    }
    return result;
  }

  std::vector<py::object> borrowed_;
  DescribedLexicon& lexicon_;
  const py::object compose_;
  const Predictor predictor_;
};

}  // namespace

PYBIND11_MODULE(_runtime, module) {
  using py::arg, py::object;
  py::class_<DescribedLexicon>(module, "Lexicon")
      .def(py::init<const py::list&, const py::list&, const std::string&, py::function, bool>())
      .def("lookup", &DescribedLexicon::lookup)
      .def("tokens", &DescribedLexicon::tokens);
  py::class_<PairTable>(module, "PairTable")
      .def(py::init(&make_pair_table))
      .def("merge", &merge_pairs);
  py::class_<BoundPredictor>(module, "Predictor")
      .def(py::init<object, object, object, int64_t, object, py::list, object, object, object,
                    object, int64_t>(),
           arg("lexicon"), arg("pairs"), arg("compose"), arg("max_length"), arg("table"),
           arg("layers"), arg("class_weight"), arg("class_bias"), arg("linear_weight"),
           arg("prior"), arg("memory_budget"))
      .def("logits", &BoundPredictor::logits)
      .def("winning_windows", &BoundPredictor::winning_windows)
      .def_property_readonly("tabulated_rows", &BoundPredictor::tabulated_rows);
  module.def("usable_cpus", [] { return usable_cpus(); });
  bind_training(module);
}

}  // namespace fastcnn::python
