// A filter tap's gradient is a weighted sum of the tokens under it, one from each text.
#include "core/conv_pool/backward.h"

namespace fastcnn {
namespace {

constexpr int64_t kFiltersPerTask = 16, kTextsAhead = 8;
constexpr int64_t kTextsPerSum = 128;  // short sums round less

// The gradients of a block of filters. `rows` are the embeddings by slot. Either output may be
// null.
template <class T>
void block_gradient(const Winners<T>& winners, const Filters<T> block, const T* const* rows,
                    T* weight_grad, T* bias_grad) {
  struct Winner {
    int32_t text, start;
    T scale;
  };
  const Kernels<T>& kernels = winners.context.template kernels<T>();
  const int64_t batch = winners.texts.batch, length = winners.texts.length;
  const int64_t dim = winners.texts.dim, width = block.width;
  const bool needs_transpose = weight_grad && block.conv1d && width > 1;
  const Scratch tap_major_sums(needs_transpose ? block.count * width * dim * sizeof(T) : 0);
  T* sums = needs_transpose ? tap_major_sums.as<T>() : weight_grad;
  double bias_sums[kFiltersPerTask] = {};

  for (int64_t first = 0; first < batch; first += kTextsPerSum) {
    Winner lists[kFiltersPerTask][kTextsPerSum + 1];
    int64_t found[kFiltersPerTask] = {};
    for (int32_t text = 0; text < std::min(kTextsPerSum, batch - first); ++text) {
      const int64_t at = (first + text) * winners.stride + block.feature;
      const int32_t* windows = winners.windows + at;
      const T* grad = winners.grad + at;
      if (first + text + kTextsAhead < batch) {  // too long a stride for the hardware to follow
        for (const int64_t f : {int64_t{0}, block.count - 1}) {
          __builtin_prefetch(windows + kTextsAhead * winners.stride + f);
          __builtin_prefetch(grad + kTextsAhead * winners.stride + f);
        }
      }
      for (int64_t f = 0; f < block.count; ++f) {
        lists[f][found[f]] = {text, int32_t(windows[f] - block.left), grad[f]};
        found[f] += winners.has_gradient(windows[f], grad[f]);
      }
    }
    const int32_t* slots = winners.slots(first);
    for (int64_t f = 0; f < block.count; ++f) {
      const Winner *const begin = lists[f], *const end = begin + found[f];
      for (const Winner* winner = begin; winner < end; ++winner) bias_sums[f] += winner->scale;
      for (int64_t tap = 0; sums && tap < width; ++tap) {
        Term<T> terms[kTextsPerSum];
        int64_t count = 0;
        for (const Winner* winner = begin; winner < end; ++winner) {
          const int64_t position = winner->start + tap;
          if (static_cast<uint64_t>(position) >= static_cast<uint64_t>(length)) continue;
          terms[count++] = {rows[slots[winner->text * length + position]], winner->scale};
        }
        kernels.add_terms(terms, count, 0, dim, first == 0, sums + (f * width + tap) * dim);
      }
    }
  }
  if (needs_transpose) kernels.transpose(sums, block.count, width, dim, weight_grad);
  if (bias_grad) std::copy_n(bias_sums, block.count, bias_grad + block.feature);
}

}  // namespace

template <class T>
void filter_gradients(const Winners<T>& winners, std::vector<T*> weight_grads, T* bias_grad) {
  if constexpr (std::is_same_v<T, float>) {
    if (winners.products) {
      winners.products->weight_gradients(winners, weight_grads);
      std::fill(weight_grads.begin(), weight_grads.end(), nullptr);  // only the biases are left
    }
  }
  const bool any_weights =
      std::any_of(weight_grads.begin(), weight_grads.end(), [](T* grad) { return grad; });
  if (!any_weights && !bias_grad) return;
  const Rows<T> rows =
      any_weights ? Rows<T>(winners.context, winners.texts, winners.ids) : Rows<T>();
  const auto blocks =
      split(winners.layers, winners.texts.dim, [](const auto&) { return kFiltersPerTask; });
  winners.threads.run_tasks(blocks.size(), [&](int64_t i) {
    const Filters<T>& block = blocks[i];
    T* out = weight_grads[block.layer];
    if (out) out += block.weights - winners.layers[block.layer].weights;
    block_gradient(winners, block, rows.pointers.data(), out, bias_grad);
  });
}

template void filter_gradients(const Winners<float>&, std::vector<float*>, float*);
template void filter_gradients(const Winners<double>&, std::vector<double*>, double*);

}  // namespace fastcnn
