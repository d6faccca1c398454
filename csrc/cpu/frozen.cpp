// Inference from tabulated projections, classifier included. Tokens outside the table go through
// the routine that filled it, so a result does not depend on which rows were tabulated.
#include <torch/csrc/stable/library.h>

#include "conv_pool_forward.h"
#include "screening.h"

namespace fastcnn {
namespace {

constexpr int64_t kAlign = 16;  // a multiple of every level's lanes, so that any can read the table
constexpr int64_t kChunkPositions = 1 << 14, kTextsPerTask = 48;

std::vector<Filters<float>> split_evenly(const std::vector<Filters<float>>& layers, int64_t dim) {
  return split(layers, dim, [](const auto&) { return kLargestBlock; });
}

// Where things lie. `constants` holds each block's panel and bias, then the classifier's.
struct Layout {
  std::vector<Filters<float>> layers, blocks;
  std::vector<int64_t> columns;  // by block, and one more: the first column in a tabulated row
  int64_t dim, features, classes, class_columns;

  // `sizes` is dim, classes, and then each layer's count, width, left and right.
  explicit Layout(const Tensor& sizes) : columns{0} {
    const int64_t *size = read<int64_t>(sizes), *end = size + sizes.numel();
    dim = size[0], classes = size[1], class_columns = round_up(classes, kAlign), features = 0;
    for (size += 2; size < end; features += size[0], size += 4) {
      layers.push_back(
          {nullptr, nullptr, size[0], size[1], size[2], size[3], false, features, layers.size()});
    }
    blocks = split_evenly(layers, 0);
    for (const auto& block : blocks) columns.push_back(columns.back() + block.columns(kAlign));
  }

  int64_t row_size() const { return columns.back(); }
  int64_t width(int64_t block) const { return columns[block + 1] - columns[block]; }
  int64_t panel(int64_t block) const { return columns[block] * dim + block * kLargestBlock; }
  int64_t bias(int64_t block) const { return panel(block) + width(block) * dim; }
  int64_t class_panel() const { return panel(blocks.size()); }
  int64_t class_bias() const { return class_panel() + features * class_columns; }
};

// Projects `count` rows onto a block, and stores the results as the table does, `stride` apart.
void project_stored(const Kernels<float>& kernels, const Layout& layout, const float* constants,
                    int64_t block, const float* const* rows, int64_t count, Storage storage,
                    char* out, int64_t stride) {
  const int64_t width = layout.width(block);
  const float* panel = constants + layout.panel(block);
  if (storage == Storage::native && stride == width * 4) {
    return kernels.project(rows, count, layout.dim, panel, width, width,
                           reinterpret_cast<float*>(out));
  }
  const Scratch wide(count * width * sizeof(float));
  kernels.project(rows, count, layout.dim, panel, width, width, wide.as<float>());
  for (int64_t r = 0; r < count; ++r) {
    kernels.narrow(wide.as<float>() + r * width, width, storage, out + r * stride);
  }
}

int64_t frozen_row_size(Tensor sizes) { return Layout(sizes).row_size(); }

// Fills `projections` with the rows of `ids` [1, n] and then the zero vector's. Returns
// `constants`.
Tensor frozen_tabulate(int64_t level, Tensor sizes, Tensor ids, Tensor table,
                       std::vector<Tensor> weights, std::vector<Tensor> biases, Tensor class_weight,
                       Tensor class_bias, Tensor projections) {
  const Kernels<float>& kernels = kernels_at<float>(level);
  const Layout layout(sizes);
  Tensor packed = allocate(table, {layout.class_bias() + layout.classes}, ScalarType::Float);
  torch::stable::zero_(packed);
  float* constants = write<float>(packed);
  const std::vector<int64_t> unpadded(2 * weights.size());
  Precision<float> precision(kernels);
  const auto blocks = split_evenly(read_layers(precision, weights, biases, unpadded), layout.dim);
  for (size_t i = 0; i < blocks.size(); ++i) {
    kernels.pack(blocks[i].weights, blocks[i].count, blocks[i].width, layout.dim, blocks[i].conv1d,
                 constants + layout.panel(i), layout.width(i));
    std::copy_n(blocks[i].bias, blocks[i].count, constants + layout.bias(i));
  }
  kernels.pack(read<float>(class_weight), layout.classes, 1, layout.features, false,
               constants + layout.class_panel(), layout.class_columns);
  std::copy_n(read<float>(class_bias), layout.classes, constants + layout.class_bias());

  const Texts texts(ids, table, std::nullopt, std::nullopt);
  const Storage storage = storage_of(projections);
  const int64_t item = item_size<float>(storage), stride = layout.row_size() * item;
  char* out = write<char>(projections);
  prefer_huge_pages(out, projections.numel() * item);
  const int64_t threads = threads_for(double(texts.length) * stride);
  run_ranges(texts.length + 1, 240, threads, [&](int64_t begin, int64_t end) {
    std::vector<int64_t> some;
    for (int64_t i = begin; i < end; ++i)
      some.push_back(i < texts.length ? texts.ids[i] : kOutside);
    const Rows<float> rows(kernels, texts, some);
    for (size_t block = 0; block < blocks.size(); ++block) {
      project_stored(kernels, layout, constants, block, rows.pointers.data(), end - begin, storage,
                     out + begin * stride + layout.columns[block] * item, stride);
    }
  });
  return packed;
}

struct Located {
  Chunk chunk;
  std::vector<int32_t> rows;  // by slot: the tabulated row, or -1
  Rows<float> missing;
};

void pool_tabulated(const Kernels<float>& kernels, const Layout& layout, const Texts& texts,
                    const int32_t* tabulated_row, const Tensor& projections, const float* constants,
                    float* features) {
  const Storage storage = storage_of(projections);
  const int64_t item = item_size<float>(storage), stride = layout.row_size() * item;
  const int32_t zero_row = projections.size(0) - 2;
  const char* tabulated = read<char>(projections);
  const int64_t tasks = layout.blocks.size();
  const int64_t threads = threads_for(double(texts.batch) * texts.length * stride / 4);
  run_chunks(
      texts, count_chunks(texts, layout.layers, kChunkPositions), tasks, threads,
      [&](int64_t begin, int64_t end) {
        Located located{Chunk(texts, begin, end, layout.layers), {}, {}};
        std::vector<int64_t> missing;
        located.rows.reserve(located.chunk.ids.size());
        for (const int64_t id : located.chunk.ids) {
          located.rows.push_back(id == kOutside ? zero_row : tabulated_row[id]);
          if (located.rows.back() < 0) missing.push_back(id);
        }
        located.missing = Rows<float>(kernels, texts, missing);
        return located;
      },
      [&](const Located& located, int64_t block) {
        const int64_t missing = located.missing.pointers.size(), width = layout.width(block) * item;
        const Scratch fresh(missing ? missing * width + kOverread : 0);
        project_stored(kernels, layout, constants, block, located.missing.pointers.data(), missing,
                       storage, fresh.as<char>(), width);
        const Scratch pointers(located.rows.size() * sizeof(void*));
        const char *column = tabulated + layout.columns[block] * item, *next = fresh.as<char>();
        const void** pointer = pointers.as<const void*>();
        for (const int32_t row : located.rows) {
          *pointer++ = row >= 0 ? column + row * stride : std::exchange(next, next + width);
        }
        located.chunk.pool(kernels, layout.blocks[block], constants + layout.bias(block),
                           pointers.as<const void*>(), storage, true, features, nullptr,
                           layout.features);
      });
}

// Whether so little of the batch is tabulated that screening all of it is faster.
bool starved(const Layout& layout, const Texts& texts, const int32_t* tabulated_row) {
  const int64_t sampled = std::min(texts.batch, ceil_div(kChunkPositions, texts.length + 1));
  const int64_t positions = sampled * texts.length;
  const auto count_missing = [&](const int64_t* ids, int64_t count) {
    return std::count_if(ids, ids + count, [&](int64_t id) { return tabulated_row[id] < 0; });
  };
  const auto cost = [&](int64_t rows) {
    return screening_cost(rows, sampled, positions, layout.dim, layout.row_size());
  };
  // Usually it would not pay even if the batch held nothing but its missing ids, each once.
  if (const int64_t most = count_missing(texts.ids, positions); cost(most) >= most) return false;
  Slots distinct(positions, texts.rows);
  for (int64_t i = 0; i < positions; ++i) distinct.of(texts.ids[i]);
  const std::vector<int64_t> ids = distinct.ids();
  return cost(ids.size()) < count_missing(ids.data(), ids.size());
}

// `row_of` gives each id's row in `projections`, or -1. That ends with the zero vector's row and
// a spare one, for the kernels to overread. `filters`, if given, holds each layer's weights
// [count, width, dim] and then its bias, and allows batches to bypass the table.
Tensor frozen_forward(int64_t level, Tensor ids, std::optional<Tensor> lengths, Tensor sizes,
                      Tensor table, Tensor row_of, Tensor projections, Tensor packed,
                      std::optional<Tensor> filters) {
  const Kernels<float>& kernels = kernels_at<float>(level);
  Layout layout(sizes);
  const Texts texts(ids, table, std::nullopt, lengths);
  const float* constants = read<float>(packed);
  const Scratch features(texts.batch * layout.features * sizeof(float));
  if (filters && screen_at(level) && starved(layout, texts, read<int32_t>(row_of))) {
    const float* next = read<float>(filters);
    for (auto& layer : layout.layers) {
      layer.weights = std::exchange(next, next + layer.count * layer.width * layout.dim);
      layer.bias = std::exchange(next, next + layer.count);
    }
    pool_features<float>(level, texts, layout.layers, features.as<float>(), nullptr);
  } else {
    pool_tabulated(kernels, layout, texts, read<int32_t>(row_of), projections, constants,
                   features.as<float>());
  }

  const Tensor result = allocate(table, {texts.batch, layout.classes}, ScalarType::Float);
  float* logits = write<float>(result);
  const double work = double(texts.batch) * layout.features * layout.class_columns / kernels.lanes;
  run_ranges(texts.batch, kTextsPerTask, threads_for(work), [&](int64_t begin, int64_t end) {
    const float* rows[kTextsPerTask];
    for (int64_t b = begin; b < end; ++b)
      rows[b - begin] = features.as<float>() + b * layout.features;
    const Scratch products((end - begin) * layout.class_columns * sizeof(float));
    kernels.project(rows, end - begin, layout.features, constants + layout.class_panel(),
                    layout.class_columns, layout.class_columns, products.as<float>());
    for (int64_t b = begin; b < end; ++b) {
      const float* product = products.as<float>() + (b - begin) * layout.class_columns;
      for (int64_t c = 0; c < layout.classes; ++c) {
        logits[b * layout.classes + c] = product[c] + constants[layout.class_bias() + c];
      }
    }
  });
  return result;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fastcnn_cpu, m) {
  m.def("frozen_row_size(Tensor sizes) -> int");
  m.def(
      "frozen_tabulate(int level, Tensor sizes, Tensor ids, Tensor table, Tensor[] weights, "
      "Tensor[] biases, Tensor class_weight, Tensor class_bias, Tensor(a!) projections) -> Tensor");
  m.def(
      "frozen_forward(int level, Tensor ids, Tensor? lengths, Tensor sizes, Tensor table, "
      "Tensor row_of, Tensor projections, Tensor constants, Tensor? filters) -> Tensor");
}
STABLE_TORCH_LIBRARY_IMPL(fastcnn_cpu, CPU, m) {
  m.impl("frozen_row_size", TORCH_BOX(&frozen_row_size));
  m.impl("frozen_tabulate", TORCH_BOX(&frozen_tabulate));
  m.impl("frozen_forward", TORCH_BOX(&frozen_forward));
}

}  // namespace fastcnn
