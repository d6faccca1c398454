#pragma once

#include <pybind11/pybind11.h>

namespace fastcnn::python {

// Adds the class TrainedTextCNN.
void bind_training(pybind11::module_& module);

}  // namespace fastcnn::python
