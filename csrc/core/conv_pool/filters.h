// The convolutions' filters, and their division into blocks.
#pragma once

#include <vector>

#include "core/context.h"
#include "core/memory.h"

namespace fastcnn {

// Filters of one width: a whole layer's, or a block of them. A filter has `width` taps, each a
// vector that multiplies one token. A window is the `width` neighbouring tokens under it.
template <class T>
struct Filters {
  const T* weights;
  const T* bias;  // may be null
  int64_t count, width;
  int64_t left, right;  // zero vectors of padding around a text
  bool conv1d;          // weights are [count, dim, width], not [count, width, dim]
  bool relu = true;     // if false, a feature is the plain maximum plus the bias
  int64_t feature = 0;  // the first one's index among all the features
  size_t layer = 0;     // its index among the layers

  // Of the filters' panel: one for each tap, up to whole vectors.
  int64_t columns(int64_t lanes) const { return round_up(count * width, lanes); }
  // The weights behind a column of the panel. They must be laid out [count, width, dim].
  const T* tap_of_column(int64_t column, int64_t dim) const {
    return weights + (column % count * width + column / count) * dim;
  }
  // In a text of this length. One shorter than the filters still has a window.
  int64_t windows(int64_t length) const {
    return std::max<int64_t>(length + left + right - width + 1, 1);
  }
};

template <class T>
int64_t count_features(const std::vector<Filters<T>>& layers) {
  return layers.empty() ? 0 : layers.back().feature + layers.back().count;
}

// Appends a layer, whose features follow those of the layers before it.
template <class T>
void add_layer(std::vector<Filters<T>>& layers, Filters<T> layer) {
  layer.feature = count_features(layers);
  layer.layer = layers.size();
  layers.push_back(layer);
}

template <class T>
int64_t count_taps(const std::vector<Filters<T>>& layers) {
  int64_t taps = 0;
  for (const auto& layer : layers) taps += layer.count * layer.width;
  return taps;
}

// Conv1d weights [count, dim, width] as [count, width, dim], copied to `space` if they differ.
template <class T>
const T* tap_major(const Context& context, const T* weights, int64_t count, int64_t dim,
                   int64_t width, Scratch& space) {
  if (width == 1) return weights;
  const int64_t size = width * dim;
  space = Scratch(count * size * sizeof(T));
  context.threads.for_work(count * size).run_ranges(count, 16, [&](int64_t begin, int64_t end) {
    context.kernels<T>().transpose(weights + begin * size, end - begin, dim, width,
                                   space.as<T>() + begin * size);
  });
  return space.as<T>();
}

template <class T>
void make_tap_major(const Context& context, Filters<T>& layer, int64_t dim, Scratch& space) {
  if (!std::exchange(layer.conv1d, false)) return;
  layer.weights = tap_major(context, layer.weights, layer.count, dim, layer.width, space);
}

constexpr int64_t kLargestBlock = 64;  // the most filters that one pooling pass holds in registers

// Blocks of at most `size_for(layer)` filters, the costliest first so that threads finish together.
template <class T, class Size>
std::vector<Filters<T>> split(const std::vector<Filters<T>>& layers, int64_t dim, Size size_for) {
  std::vector<Filters<T>> blocks;
  for (const auto& layer : layers) {
    const int64_t size = size_for(layer);
    for (int64_t first = 0; first < layer.count; first += size) {
      Filters<T>& block = blocks.emplace_back(layer);
      block.weights += first * layer.width * dim;
      if (block.bias) block.bias += first;
      block.count = std::min(size, layer.count - first);
      block.feature += first;
    }
  }
  std::stable_sort(blocks.begin(), blocks.end(), [](const auto& a, const auto& b) {
    return a.count * a.width > b.count * b.width;
  });
  return blocks;
}

}  // namespace fastcnn
