// Tensors of any floating type, read and written in the type that the kernels compute in.
#pragma once

#include "tensors.h"

namespace fastcnn::ops {

template <class T>
class Precision {
 public:
  explicit Precision(const Context& context)
      : kernels_(context.kernels<T>()), threads_(context.threads) {}

  const T* input(const Tensor& tensor) {
    const Storage storage = storage_of(tensor);
    if (storage == Storage::native) return read<T>(tensor);
    const uint16_t* stored = read<uint16_t>(tensor);
    T* wide = inputs_.emplace_back(tensor.numel() * sizeof(T)).template as<T>();
    convert(tensor.numel(), [&](int64_t begin, int64_t end) {
      kernels_.widen(stored + begin, storage, end - begin, wide + begin);
    });
    return wide;
  }

  // What is written here has reached the tensor after `finish`.
  T* output(const Tensor& tensor) {
    if (storage_of(tensor) == Storage::native) return write<T>(tensor);
    return outputs_.emplace_back(tensor, Scratch(tensor.numel() * sizeof(T)))
        .second.template as<T>();
  }

  void finish() const {
    for (const auto& [tensor, memory] : outputs_) {
      const Storage storage = storage_of(tensor);
      const T* wide = memory.template as<T>();
      uint16_t* stored = write<uint16_t>(tensor);
      convert(tensor.numel(), [&](int64_t begin, int64_t end) {
        kernels_.narrow(wide + begin, end - begin, storage, stored + begin);
      });
    }
  }

 private:
  template <class Body>
  void convert(int64_t count, const Body& body) const {
    threads_.for_work(count / 4).run_ranges(count, 1 << 15, body);
  }

  const Kernels<T>& kernels_;
  const Threads threads_;
  std::vector<Scratch> inputs_;
  std::vector<std::pair<Tensor, Scratch>> outputs_;
};

}  // namespace fastcnn::ops
