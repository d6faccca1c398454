// The core's TextCNN under training, for fastcnn/training/textcnn/native.py.
#include "training.h"

#include <pybind11/stl.h>

#include "core/train/textcnn.h"
#include "gil.h"
#include "text.h"

namespace fastcnn::python {
namespace {

using Floats = Array<float>;
using Layer =
    std::tuple<Floats, Floats, int64_t>;  // weight [filters, 1, width, dim], bias, padding

// The arrays stay the caller's, who keeps them alive. They are trained in place.
std::unique_ptr<TrainedTextCnn> make(int64_t threads, Floats table,
                                     const std::optional<Floats>& static_table,
                                     const Array<int32_t>& first_tokens,
                                     std::optional<Floats> table_squares, Floats dense,
                                     Floats means, Floats squares, const std::vector<Layer>& layers,
                                     const Floats& class_weight, const Floats& class_bias) {
  std::vector<Filters<float>> filters;
  for (const auto& [weight, bias, padding] : layers) {
    add_layer(filters, {weight.data(), bias.data(), weight.shape(0), weight.shape(2), padding,
                        padding, false});
  }
  return std::make_unique<TrainedTextCnn>(
      Context{best_level(), Threads(threads)},
      TrainedTable{table.mutable_data(), static_table ? static_table->data() : nullptr,
                   first_tokens.data(), table_squares ? table_squares->mutable_data() : nullptr,
                   table.shape(0), table.shape(1)},
      DenseWeights{dense.mutable_data(), means.mutable_data(), squares.mutable_data(),
                   dense.size()},
      filters,
      Classifier{class_weight.data(), class_bias.data(), class_bias.size(), class_weight.shape(1)});
}

void read(TrainedTextCnn& network, const Array<int32_t>& ids) {
  const WithoutGil unlocked;
  network.read(ids.data(), ids.shape(0), ids.shape(1));
}

Floats forward(TrainedTextCnn& network, float dropout, uint32_t seed, bool may_round) {
  Floats logits({py::ssize_t(network.texts()), py::ssize_t(network.classes())});
  {
    const WithoutGil unlocked;
    network.forward({dropout, seed}, may_round, logits.mutable_data());
  }
  return logits;
}

void backward(TrainedTextCnn& network, const Floats& logit_gradient) {
  if (logit_gradient.size() != network.texts() * network.classes()) {
    throw std::invalid_argument("the gradient does not have the logits' shape");
  }
  const WithoutGil unlocked;
  network.backward(logit_gradient.data());
}

void step(TrainedTextCnn& network, int64_t steps, double rate, double weight_decay,
          float table_rate) {
  network.step({rate, weight_decay, steps}, table_rate);
}

}  // namespace

void bind_training(py::module_& module) {
  using Unlocked = py::call_guard<WithoutGil>;
  const auto in_place = [](const char* name) { return py::arg(name).noconvert(); };
  py::class_<TrainedTextCnn>(module, "TrainedTextCNN")
      .def(py::init(&make), py::arg("threads"), in_place("table"), in_place("static_table"),
           in_place("first_tokens"), in_place("table_squares"), in_place("dense"),
           in_place("means"), in_place("squares"), in_place("layers"), in_place("class_weight"),
           in_place("class_bias"))
      .def("read", &read)
      .def("forward", &forward)
      .def("backward", &backward)
      .def("move_against", &TrainedTextCnn::move_against, Unlocked())
      .def("step", &step, Unlocked());
}

}  // namespace fastcnn::python
