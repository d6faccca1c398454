#include "core/frozen.h"

#include "core/conv_pool/forward.h"
#include "core/conv_pool/screening.h"

namespace fastcnn {
namespace {

constexpr int64_t kAlign = 16;  // a multiple of every level's lanes, so that any can read the table
constexpr int64_t kChunkPositions = 1 << 14, kTextsPerTask = 48;

std::vector<Filters<float>> split_evenly(const std::vector<Filters<float>>& layers, int64_t dim) {
  return split(layers, dim, [](const auto&) { return kLargestBlock; });
}

// Projects `count` rows onto a block, and stores the results as the table does, `stride` apart.
void project_stored(const Kernels<float>& kernels, const FrozenLayout& layout, const float* packed,
                    int64_t block, const float* const* rows, int64_t count, Storage storage,
                    char* out, int64_t stride) {
  const int64_t width = layout.width(block);
  const float* panel = packed + layout.panel(block);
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

// A chunk, and where to get each of its distinct tokens' projections.
struct LocatedChunk {
  Chunk chunk;
  std::vector<int32_t> rows;  // by slot: the tabulated row, or -1
  Rows<float> missing;        // the embeddings of those that are not tabulated, in order
};

void pool_tabulated(const Context& context, const FrozenLayout& layout, const FrozenTable& table,
                    const Texts& texts, float* features) {
  const Kernels<float>& kernels = context.kernels<float>();
  const Storage storage = table.storage;
  const int64_t item = item_size<float>(storage), stride = layout.row_size() * item;
  const char* tabulated = static_cast<const char*>(table.projections);
  const int64_t tasks = layout.blocks.size();
  const Threads threads = context.threads.for_work(double(texts.batch) * texts.length * stride / 4);
  run_chunks(
      texts, count_chunks(texts, layout.layers, kChunkPositions), tasks, threads,
      [&](int64_t begin, int64_t end) {
        LocatedChunk located{Chunk(texts, begin, end, layout.layers), {}, {}};
        std::vector<int64_t> missing;
        located.rows.reserve(located.chunk.ids.size());
        for (const int64_t id : located.chunk.ids) {
          located.rows.push_back(id == kOutside ? table.zero_row : table.row_of[id]);
          if (located.rows.back() < 0) missing.push_back(id);
        }
        located.missing = Rows<float>(context, texts, missing);
        return located;
      },
      [&](const LocatedChunk& located, int64_t block) {
        const int64_t missing = located.missing.pointers.size(), width = layout.width(block) * item;
        const Scratch fresh(missing ? missing * width + kOverread : 0);
        project_stored(kernels, layout, table.packed, block, located.missing.pointers.data(),
                       missing, storage, fresh.as<char>(), width);
        const Scratch pointers(located.rows.size() * sizeof(void*));
        const char *column = tabulated + layout.columns[block] * item, *next = fresh.as<char>();
        const void** pointer = pointers.as<const void*>();
        for (const int32_t row : located.rows) {
          *pointer++ = row >= 0 ? column + row * stride : std::exchange(next, next + width);
        }
        located.chunk.pool(kernels, layout.blocks[block], table.packed + layout.bias(block),
                           pointers.as<const void*>(), storage, true, features, nullptr,
                           layout.features);
      });
}

// Whether so little of the batch is tabulated that screening all of it is faster.
bool should_bypass_table(const FrozenLayout& layout, const Texts& texts, const int32_t* row_of) {
  const int64_t sampled = std::min(texts.batch, ceil_div(kChunkPositions, texts.length + 1));
  const int64_t positions = sampled * texts.length;
  const auto count_missing = [&](const int64_t* ids, int64_t count) {
    return std::count_if(ids, ids + count, [&](int64_t id) { return row_of[id] < 0; });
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

// logits [texts, classes] = features [texts, features] * class_weight^T + class_bias
void classify(const Context& context, const FrozenLayout& layout, const float* packed,
              const float* features, int64_t texts, float* logits) {
  const Kernels<float>& kernels = context.kernels<float>();
  const double work = double(texts) * layout.features * layout.class_columns / kernels.lanes;
  context.threads.for_work(work).run_ranges(texts, kTextsPerTask, [&](int64_t begin, int64_t end) {
    const float* rows[kTextsPerTask];
    for (int64_t b = begin; b < end; ++b) rows[b - begin] = features + b * layout.features;
    const Scratch products((end - begin) * layout.class_columns * sizeof(float));
    kernels.project(rows, end - begin, layout.features, packed + layout.class_panel(),
                    layout.class_columns, layout.class_columns, products.as<float>());
    for (int64_t b = begin; b < end; ++b) {
      const float* product = products.as<float>() + (b - begin) * layout.class_columns;
      for (int64_t c = 0; c < layout.classes; ++c) {
        logits[b * layout.classes + c] = product[c] + packed[layout.class_bias() + c];
      }
    }
  });
}

}  // namespace

FrozenLayout::FrozenLayout(const int64_t* sizes, int64_t count)
    : columns{0}, dim(sizes[0]), classes(sizes[1]), class_columns(round_up(classes, kAlign)) {
  for (const int64_t* layer = sizes + 2; layer < sizes + count; layer += 4) {
    add_layer(layers, {nullptr, nullptr, layer[0], layer[1], layer[2], layer[3], false});
  }
  features = count_features(layers);
  blocks = split_evenly(layers, 0);
  for (const auto& block : blocks) columns.push_back(columns.back() + block.columns(kAlign));
}

void frozen_pack(const Context& context, const FrozenLayout& layout,
                 const std::vector<Filters<float>>& layers, const float* class_weight,
                 const float* class_bias, float* packed) {
  const Kernels<float>& kernels = context.kernels<float>();
  std::fill_n(packed, layout.packed_size(), 0.0f);
  const auto blocks = split_evenly(layers, layout.dim);
  for (size_t i = 0; i < blocks.size(); ++i) {
    kernels.pack(blocks[i].weights, blocks[i].count, blocks[i].width, layout.dim, blocks[i].conv1d,
                 packed + layout.panel(i), layout.width(i));
    std::copy_n(blocks[i].bias, blocks[i].count, packed + layout.bias(i));
  }
  kernels.pack(class_weight, layout.classes, 1, layout.features, false,
               packed + layout.class_panel(), layout.class_columns);
  std::copy_n(class_bias, layout.classes, packed + layout.class_bias());
}

void frozen_tabulate(const Context& context, const FrozenLayout& layout, const float* packed,
                     const Embeddings& embeddings, const int64_t* ids, int64_t count,
                     Storage storage, void* projections) {
  check_ids(ids, count, embeddings.rows);
  const int64_t item = item_size<float>(storage), stride = layout.row_size() * item;
  prefer_huge_pages(projections, (count + 1) * stride);
  const Threads threads = context.threads.for_work(double(count) * stride);
  threads.run_ranges(count + 1, 240, [&](int64_t begin, int64_t end) {
    std::vector<int64_t> some;
    for (int64_t i = begin; i < end; ++i) some.push_back(i < count ? ids[i] : kOutside);
    const Rows<float> rows(context, embeddings, some);
    char* out = static_cast<char*>(projections) + begin * stride;
    for (size_t block = 0; block < layout.blocks.size(); ++block) {
      project_stored(context.kernels<float>(), layout, packed, block, rows.pointers.data(),
                     end - begin, storage, out + layout.columns[block] * item, stride);
    }
  });
}

void frozen_forward(const Context& context, const FrozenLayout& layout, const FrozenTable& table,
                    const Texts& texts, float* logits) {
  const Scratch features(texts.batch * layout.features * sizeof(float));
  if (table.filters && screen_at(context.level) &&
      should_bypass_table(layout, texts, table.row_of)) {
    std::vector<Filters<float>> layers = layout.layers;
    const float* next = table.filters;
    for (auto& layer : layers) {
      layer.weights = std::exchange(next, next + layer.count * layer.width * layout.dim);
      layer.bias = std::exchange(next, next + layer.count);
    }
    conv_pool_forward<float>(context, texts, layers, features.as<float>(), nullptr);
  } else {
    pool_tabulated(context, layout, table, texts, features.as<float>());
  }
  classify(context, layout, table.packed, features.as<float>(), texts.batch, logits);
}

}  // namespace fastcnn
