// Dropout's mask, drawn from a copy of the state of PyTorch's generator.
#include <torch/csrc/stable/library.h>

#include "core/dropout.h"
#include "tensors.h"

namespace fastcnn::ops {
namespace {

// How the bytes of `torch.get_rng_state()` begin. Checkpoints hold them, so they do not change.
struct SavedGenerator {
  uint64_t seed;
  int32_t left;  // one more than the words that have not been drawn
  int32_t seeded;
  uint64_t next;
  uint64_t words[Twister::kWords];
};

// Fills the dense tensor `mask`, in the order of its memory, with zeros and copies of the one
// element of `kept`. Advances `state`.
void draw_dropout_mask(Tensor state, double keep, Tensor kept, Tensor mask) {
  if (state.numel() < int64_t{sizeof(SavedGenerator)}) {
    throw std::invalid_argument("this is not the state of PyTorch's CPU generator");
  }
  SavedGenerator& saved = *write<SavedGenerator>(state);
  Twister twister;
  std::copy_n(saved.words, Twister::kWords, twister.words);
  twister.used = std::clamp(Twister::kWords + 1 - saved.left, 0, Twister::kWords);
  const auto draw = [&](auto zero) {
    using Bits = decltype(zero);
    draw_mask(twister, keep, *read<Bits>(kept), mask.numel(), write<Bits>(mask));
  };
  switch (mask.element_size()) {
    case 2: draw(uint16_t{}); break;
    case 4: draw(uint32_t{}); break;
    default: draw(uint64_t{});
  }
  std::copy_n(twister.words, Twister::kWords, saved.words);
  saved.left = Twister::kWords + 1 - twister.used;
  saved.next = twister.used;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fastcnn_cpu, m) {
  m.def("draw_dropout_mask(Tensor(a!) state, float keep, Tensor kept, Tensor(b!) mask) -> ()");
}
STABLE_TORCH_LIBRARY_IMPL(fastcnn_cpu, CPU, m) {
  m.impl("draw_dropout_mask", TORCH_BOX(&draw_dropout_mask));
}

}  // namespace fastcnn::ops
