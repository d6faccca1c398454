#include "core/frozen.h"

#include "core/conv_pool/forward.h"
#include "core/conv_pool/screening.h"

namespace fastcnn {
namespace {

constexpr int64_t kChunkPositions = 1 << 14;
constexpr int64_t kChunkBytes = 16
                                << 20;  // of projections made for a chunk; one text may need more
constexpr int64_t kTextsPerTask = 48, kRowsPerTask = 240;

std::vector<Filters<float>> split_evenly(const std::vector<Filters<float>>& layers, int64_t dim) {
  return split(layers, dim, [](const auto&) { return kRowBlockFilters; });
}

// A row must round alike in the table and when it is projected on demand, but the library's order
// of summation may depend on its shapes. So every product has this many rows, padded with zeros.
constexpr int64_t kUnitRows = 64;

void project_on_units(const Context& context, const FrozenLayout& layout, const BFloat16* panel,
                      const Rows<float>& vectors, BFloat16* out) {
  const Kernels<float>& kernels = context.kernels<float>();
  const int64_t dim = layout.dim, size = layout.row_size;
  context.threads.run_ranges(vectors.pointers.size(), kUnitRows, [&](int64_t begin, int64_t end) {
    const NarrowMatrix rows(Threads(1), kUnitRows, dim, [&](int64_t i, BFloat16* row) {
      if (begin + i >= end) return void(std::fill_n(row, dim, BFloat16(0.0f)));
      kernels.narrow(vectors.pointers[begin + i], dim, Storage::bfloat16, row);
    });
    multiply_rows(*context.matrix_units, rows.padded().some_columns(0, dim),
                  {panel, dim, size, size, 1}, end - begin, [&](int64_t i, const BFloat16* row) {
                    std::copy_n(row, size, out + (begin + i) * size);
                  });
  });
  if (context.route_probe) context.route_probe->saw(Route::bfloat16);
}

// Writes the vectors' rows of projections to `out`, one after another.
void project_rows(const Context& context, const FrozenLayout& layout, const float* packed,
                  const BFloat16* narrow_panel, const Rows<float>& vectors, Storage storage,
                  char* out) {
  if (narrow_panel && context.matrix_units) {  // a pickled table may have moved to another machine
    return project_on_units(context, layout, narrow_panel, vectors,
                            reinterpret_cast<BFloat16*>(out));
  }
  const Kernels<float>& kernels = context.kernels<float>();
  const int64_t count = vectors.pointers.size(), blocks = layout.blocks.size();
  const int64_t item = item_size<float>(storage), stride = layout.row_size * item;
  const double work = double(count) * layout.row_size * layout.dim / kernels.lanes;
  context.threads.for_work(work).run_tasks(ceil_div(count, kRowsPerTask) * blocks, [&](int64_t i) {
    const RowBlock& block = layout.blocks[i % blocks];
    const int64_t first = i / blocks * kRowsPerTask, rows = std::min(kRowsPerTask, count - first);
    const int64_t columns = layout.columns(block);
    char* const corner = out + first * stride + block.column * item;
    const auto project = [&](int64_t pitch, float* products) {
      kernels.project(&vectors.pointers[first], rows, layout.dim, packed + layout.panel(block),
                      columns, pitch, products);
    };
    if (storage == Storage::native)
      return project(layout.row_size, reinterpret_cast<float*>(corner));
    const Scratch products(rows * columns * sizeof(float));
    project(columns, products.as<float>());
    for (int64_t r = 0; r < rows; ++r) {
      kernels.narrow(products.as<float>() + r * columns, columns, storage, corner + r * stride);
    }
  });
}

// Consecutive texts, as the row of projections at each of their positions.
class LocatedTexts {
 public:
  // Takes texts from `begin` on, until the chunk is full.
  LocatedTexts(const FrozenLayout& layout, const FrozenTable& table, const FrozenText* begin,
               const FrozenText* end)
      : layout_(layout), table_(table), stride_(layout.row_size * item_size<float>(table.storage)) {
    spans_.reserve(std::min<int64_t>(end - begin, kTextsPerTask));
    do {
      add(*begin++);
    } while (begin < end && positions_ < kChunkPositions &&
             int64_t(missing_.size()) * stride_ < kChunkBytes);
    std::fill_n(rows_.data() + positions_, kRowsAhead, row(table.zero_row));
  }

  int64_t size() const { return spans_.size(); }

  void project_missing(const Context& context, const Untabulated& untabulated,
                       int64_t vocabulary_size) {
    if (missing_.empty()) return;
    Slots distinct(missing_.size(), vocabulary_size);
    for (const Missing& missing : missing_) distinct.of(missing.id);
    const std::vector<int64_t> ids = distinct.ids();
    fresh_ = Scratch(ids.size() * stride_ + kOverread);
    char* fresh = fresh_.as<char>();
    project_rows(context, layout_, table_.packed, table_.narrow_panel,
                 untabulated.vectors(context, ids), table_.storage, fresh);
    for (const auto [position, id] : missing_) rows_[position] = fresh + distinct.of(id) * stride_;
    for (size_t i = 0; i < ids.size(); ++i) untabulated.keep(ids[i], fresh + i * stride_);
  }

  void pool(const Context& context, float* features) const {
    const Threads threads = context.threads.for_work(double(positions_) * stride_ / 16);
    const int64_t blocks = layout_.blocks.size();
    const auto pool_rows = kernels_at(context.level).pool_rows;
    threads.run_ranges(
        size(), ceil_div(size(), 32 * threads.count() - 31), [&](int64_t begin, int64_t end) {
          const Scratch best(blocks * kRowBlockFilters * sizeof(float));
          for (int64_t i = begin; i < end; ++i) {
            pool_rows({&rows_[spans_[i].start], spans_[i].length, table_.storage,
                       layout_.blocks.data(), blocks, table_.packed, best.as<float>(),
                       features + i * layout_.features, table_.relu});
          }
        });
  }

 private:
  struct Span {
    int64_t start, length;
  };
  struct Missing {
    int64_t position, id;
  };

  const void* row(int32_t index) const {
    return static_cast<const char*>(table_.projections) + index * stride_;
  }

  void add(const FrozenText& text) {
    const int64_t widest = layout_.widest, reach = std::max(text.length + layout_.right, widest);
    rows_.resize(positions_ + layout_.left + reach + kRowsAhead);
    const void** rows = rows_.data();
    int64_t at = positions_;
    const auto append = [&](int64_t id) {
      const int32_t index = __atomic_load_n(table_.row_of + id, __ATOMIC_ACQUIRE);
      if (index < 0) missing_.push_back({at, id});
      rows[at++] = row(std::max(index, 0));
    };
    for (int64_t t = 0; t < layout_.left; ++t) rows[at++] = row(table_.zero_row);
    const int64_t start = at;
    for (int64_t t = 0, run = 0; t < text.length; ++t) {
      // `widest` copies of an id hold every distinct window of its run, such as a text's padding.
      run = t && text.ids[t] == text.ids[t - 1] ? run + 1 : 0;
      if (run < widest) append(text.ids[t]);
    }
    spans_.push_back({start, at - start});
    for (int64_t t = text.length; t < reach; ++t) {
      t < text.id_count ? append(text.ids[t]) : void(rows[at++] = row(table_.zero_row));
    }
    positions_ = at;
  }

  const FrozenLayout& layout_;
  const FrozenTable& table_;
  const int64_t stride_;
  int64_t positions_ = 0;
  std::vector<const void*> rows_;  // by position
  std::vector<Span> spans_;        // by text
  std::vector<Missing> missing_;
  Scratch fresh_;  // the projections of the missing ids
};

struct FromEmbeddings final : Untabulated {
  const Embeddings& embeddings;

  explicit FromEmbeddings(const Embeddings& embeddings) : embeddings(embeddings) {}

  Rows<float> vectors(const Context& context, const std::vector<int64_t>& ids) const override {
    return {context, embeddings, ids};
  }
};

// Whether so little of the batch is tabulated that screening all of it is faster.
bool should_bypass_table(const FrozenLayout& layout, const Texts& texts, const int32_t* row_of) {
  const int64_t sampled = std::min(texts.batch, ceil_div(kChunkPositions, texts.length + 1));
  const int64_t positions = sampled * texts.length;
  const auto count_missing = [&](const int64_t* ids, int64_t count) {
    return std::count_if(ids, ids + count, [&](int64_t id) { return row_of[id] < 0; });
  };
  const auto cost = [&](int64_t rows) {
    return screening_cost(rows, sampled, positions, layout.dim, layout.row_size);
  };
  // Usually it would not pay even if the batch held nothing but its missing ids, each once.
  if (const int64_t most = count_missing(texts.ids, positions); cost(most) >= most) return false;
  Slots distinct(positions, texts.rows);
  for (int64_t i = 0; i < positions; ++i) distinct.of(texts.ids[i]);
  const std::vector<int64_t> ids = distinct.ids();
  return cost(ids.size()) < count_missing(ids.data(), ids.size());
}

}  // namespace

FrozenLayout::FrozenLayout(const int64_t* sizes, int64_t count)
    : dim(sizes[0]), classes(sizes[1]), class_columns(round_up(classes, kRowLine)) {
  for (const int64_t* layer = sizes + 2; layer < sizes + count; layer += 4) {
    add_layer(layers, {nullptr, nullptr, layer[0], layer[1], layer[2], layer[3], false});
    widest = std::max(widest, layer[1]);
    left = std::max(left, layer[2]);
    right = std::max(right, layer[3]);
  }
  features = count_features(layers);
  for (const auto& block : split_evenly(layers, 0)) {
    const int64_t end = row_size + block.columns(kRowLine);
    const int64_t bias = end * dim + blocks.size() * kRowBlockFilters;
    blocks.push_back({block.count, block.width, std::exchange(row_size, end), block.left,
                      block.left + block.right - block.width + 1, bias, block.feature});
  }
}

void frozen_pack(const Context& context, const FrozenLayout& layout,
                 const std::vector<Filters<float>>& layers, const float* class_weight,
                 const float* class_bias, float* packed) {
  const Kernels<float>& kernels = context.kernels<float>();
  std::fill_n(packed, layout.packed_size(), 0.0f);
  const auto blocks = split_evenly(layers, layout.dim);
  for (size_t i = 0; i < blocks.size(); ++i) {
    kernels.pack(blocks[i].weights, blocks[i].count, blocks[i].width, layout.dim, blocks[i].conv1d,
                 packed + layout.panel(layout.blocks[i]), layout.columns(layout.blocks[i]));
    std::copy_n(blocks[i].bias, blocks[i].count, packed + layout.blocks[i].bias);
  }
  if (!layout.classes) return;
  kernels.pack(class_weight, layout.classes, 1, layout.features, false,
               packed + layout.class_panel(), layout.class_columns);
  std::copy_n(class_bias, layout.classes, packed + layout.class_bias());
}

bool frozen_prefers_units(const Context& context, const FrozenLayout& layout) {
  if (!context.matrix_units) return false;
  const RouteProbe* const probe = context.route_probe;
  if (probe && probe->forced) return probe->forced == Route::bfloat16;
  // One missing token costs a whole product too, so they must be twice as fast on a full one.
  const double per_row = double(layout.dim) * layout.row_size / context.kernels<float>().lanes;
  return 2 * bfloat16_product_cost(context, kUnitRows, layout.dim, layout.row_size, 1) <
         kUnitRows * per_row;
}

void frozen_narrow_panel(const Context& context, const FrozenLayout& layout, const float* packed,
                         BFloat16* narrow_panel) {
  for (const RowBlock& block : layout.blocks) {
    const int64_t columns = layout.columns(block);
    for (int64_t d = 0; d < layout.dim; ++d) {
      context.kernels<float>().narrow(packed + layout.panel(block) + d * columns, columns,
                                      Storage::bfloat16,
                                      narrow_panel + d * layout.row_size + block.column);
    }
  }
}

void frozen_tabulate(const Context& context, const FrozenLayout& layout, const float* packed,
                     const Embeddings& embeddings, const int64_t* ids, int64_t count,
                     Storage storage, void* projections, const BFloat16* narrow_panel) {
  check_ids(ids, count, embeddings.rows);
  std::vector<int64_t> all(ids, ids + count);
  all.push_back(kOutside);
  prefer_huge_pages(projections, all.size() * layout.row_size * item_size<float>(storage));
  project_rows(context, layout, packed, narrow_panel, Rows<float>(context, embeddings, all),
               storage, static_cast<char*>(projections));
}

void frozen_logits(const Context& context, const FrozenLayout& layout, const FrozenTable& table,
                   const Untabulated& untabulated, int64_t vocabulary_size,
                   const std::vector<FrozenText>& texts, float* logits) {
  for (size_t first = 0; first < texts.size();) {
    LocatedTexts chunk(layout, table, &texts[first], texts.data() + texts.size());
    chunk.project_missing(context, untabulated, vocabulary_size);
    const Scratch features(chunk.size() * layout.features * sizeof(float));
    chunk.pool(context, features.as<float>());
    frozen_classify(context, layout, table.packed, features.as<float>(), chunk.size(),
                    logits + first * layout.outputs());
    first += chunk.size();
  }
}

void frozen_forward(const Context& context, const FrozenLayout& layout, const FrozenTable& table,
                    const float* filters, const Texts& texts, float* logits) {
  if (filters && screen_at(context.level) && should_bypass_table(layout, texts, table.row_of)) {
    std::vector<Filters<float>> layers = layout.layers;
    for (auto& layer : layers) {
      layer.weights = std::exchange(filters, filters + layer.count * layer.width * layout.dim);
      layer.bias = std::exchange(filters, filters + layer.count);
      layer.relu = table.relu;
    }
    const Scratch features(texts.batch * layout.features * sizeof(float));
    conv_pool_forward<float>(context, texts, layers, features.as<float>(), nullptr);
    return frozen_classify(context, layout, table.packed, features.as<float>(), texts.batch,
                           logits);
  }
  std::vector<FrozenText> rows(texts.batch);
  for (int64_t b = 0; b < texts.batch; ++b) {
    rows[b] = {texts.ids + b * texts.length, texts.length, texts.length_of(b)};
  }
  frozen_logits(context, layout, table, FromEmbeddings(texts), texts.rows, rows, logits);
}

void frozen_classify(const Context& context, const FrozenLayout& layout, const float* packed,
                     const float* features, int64_t texts, float* logits) {
  if (!layout.classes) return void(std::copy_n(features, texts * layout.features, logits));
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

}  // namespace fastcnn
