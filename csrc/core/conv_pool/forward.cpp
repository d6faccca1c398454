// The batch is cut into chunks of texts, and the filters into blocks. A task scores one chunk's
// windows under one block, by one of the routes of route.h, and pools them.
#include "core/conv_pool/forward.h"

#include "core/conv_pool/cost_model.h"
#include "core/conv_pool/narrow_operands.h"

namespace fastcnn {
namespace {

constexpr int64_t kShortChunk = 1 << 11;  // positions

// A longer chunk repeats more tokens, but its projections leave the cache. Short rows are cheaper
// to project again than to fetch, and a float input repeats nothing.
int64_t positions_per_chunk(const Texts& texts) {
  return texts.ids ? std::clamp<int64_t>(16 * texts.dim * texts.dim, kShortChunk, 1 << 16)
                   : kShortChunk;
}

// The most filters whose projections stay in the L2 cache, unless that leaves the product too
// narrow to be efficient, or the threads too few tasks.
int64_t block_size(int64_t width, int64_t bytes_per_tap, int64_t features, int64_t threads) {
  int64_t size = kLargestBlock;
  while (size > 16 && size * width > 64 && size * width * bytes_per_tap > kCachedBytes) size /= 2;
  while (size > 16 && threads > 1 && features < 3 * threads * size) size /= 2;
  return size;
}

// The library's rounding may depend on the shapes that it is given. So with products in bfloat16,
// the work is cut as for this many threads, however many there are.
constexpr int64_t kPlannedThreads = 2;

bool is_screened(Route route) {
  return route == Route::screened || route == Route::screened_in_tiles ||
         route == Route::screened_in_bfloat16;
}

// A chunk and its tokens' embeddings, in the forms that some routes need.
template <class T>
struct Gathered {
  Chunk chunk;
  Rows<T> rows;                         // by slot
  std::vector<const T*> by_position;    // for the routes that score windows themselves
  QuantizedRows in_int16, in_bfloat16;  // for screening
  std::vector<QuantizedTiles> tiles;    // likewise, by layer
  NarrowMatrix narrow;                  // for Route::bfloat16

  Gathered() = default;

  Gathered(const Context& context, const Texts& texts, Chunk own,
           const std::vector<Filters<T>>& layers, const std::vector<Route>& routes)
      : chunk(std::move(own)) {
    const auto taking = [&](Route route) -> size_t {
      return std::count(routes.begin(), routes.end(), route);
    };
    if (taking(Route::bfloat16) < routes.size()) rows = Rows<T>(context, texts, chunk.ids);
    if (taking(Route::bfloat16) + taking(Route::projected) + taking(Route::int16) < routes.size()) {
      by_position.resize(chunk.slots.size());
      std::transform(chunk.slots.begin(), chunk.slots.end(), by_position.begin(),
                     [&](int32_t slot) { return rows.pointers[slot]; });
    }
    if constexpr (std::is_same_v<T, float>) {
      const auto quantized = [&](const MatrixUnits* units) {
        return QuantizedRows(context.threads, *screen_at(context.level), units, rows.pointers,
                             texts.dim);
      };
      if (taking(Route::screened) || taking(Route::int16)) in_int16 = quantized(nullptr);
      if (taking(Route::screened_in_bfloat16)) in_bfloat16 = quantized(context.matrix_units);
      tiles.resize(taking(Route::screened_in_tiles) ? layers.size() : 0);
      for (size_t i = 0; i < tiles.size(); ++i) {
        if (routes[i] != Route::screened_in_tiles) continue;
        tiles[i] = QuantizedTiles(context, chunk, by_position.data(), layers[i], texts.dim);
      }
      if (taking(Route::bfloat16)) narrow = narrow_embeddings(context, texts, chunk.ids);
    }
  }
};

// One task: a block of filters over a chunk.
template <class T>
struct Pooler {
  const Context& context;
  const Gathered<T>& gathered;
  int64_t dim;
  T* features;
  int32_t* windows;
  int64_t stride;
  const Kernels<T>& kernels = context.kernels<T>();

  // Returns the route that it took in the end.
  Route run(Route route, const Filters<T>& block) const {
    if constexpr (std::is_same_v<T, float>) {
      if (route == Route::bfloat16) {
        project_in_bfloat16(block);
        return route;
      }
      if (route == Route::int16) {
        if (project_in_int16(block)) return route;
        route = Route::projected;
      }
      if (is_screened(route)) {
        if (screen(route, block)) return route;
        route = Route::direct;
      }
    }
    route == Route::projected ? project(block) : score(block, route == Route::copied);
    return route;
  }

 private:
  static constexpr int64_t kWindowGroup = 48;  // stay in cache while every filter passes over them

  void project(const Filters<T>& block) const {
    const int64_t count = gathered.chunk.ids.size(), columns = block.columns(kernels.lanes);
    const Scratch memory((dim + count) * columns * sizeof(T) + kOverread);
    T *panel = memory.as<T>(), *projected = panel + dim * columns;
    kernels.pack(block.weights, block.count, block.width, dim, block.conv1d, panel, columns);
    kernels.project(gathered.rows.pointers.data(), count, dim, panel, columns, columns, projected);
    pool(gathered.chunk, block, projected, count, columns);
  }

  bool project_in_int16(const Filters<float>& block) const {
    const int64_t count = gathered.chunk.ids.size(), columns = block.columns(kernels.lanes);
    const Scratch memory(count * columns * sizeof(float) + kOverread);
    float* const projected = memory.as<float>();
    if (!project_rounded(*screen_at(context.level), gathered.in_int16, block, dim, projected)) {
      return false;
    }
    pool(gathered.chunk, block, projected, count, columns);
    return true;
  }

  bool screen(Route route, const Filters<float>& block) const {
    const ScreenedBlock task{*screen_at(context.level),
                             gathered.chunk,
                             gathered.by_position.data(),
                             block,
                             dim,
                             features,
                             windows,
                             stride};
    if (route == Route::screened_in_tiles)
      return screen_tiles(context, task, gathered.tiles[block.layer]);
    return screen_block(task, route == Route::screened ? gathered.in_int16 : gathered.in_bfloat16);
  }

  void project_in_bfloat16(const Filters<float>& block) const {
    const int64_t count = gathered.chunk.ids.size(), columns = block.columns(kernels.lanes);
    const Scratch projected(count * columns * sizeof(float) + kOverread);
    const NarrowMatrix taps = narrow_taps(kernels, block, dim);
    multiply_rows(*context.matrix_units, gathered.narrow.padded(), taps.padded().transposed(),
                  count, [&](int64_t slot, const BFloat16* row) {
                    kernels.widen(row, Storage::bfloat16, columns,
                                  projected.as<float>() + slot * columns);
                  });
    pool(gathered.chunk, block, projected.as<float>(), count, columns);
  }

  // Scores the windows themselves, and pools them as tokens under filters of width 1.
  void score(Filters<T> block, bool copy) const {
    const Chunk& chunk = gathered.chunk;
    const int64_t count = chunk.count_windows(block);
    Chunk scored;
    scored.first_text = chunk.first_text;
    scored.slots.resize(count + kLookahead), scored.origin.resize(count);
    std::vector<const T* const*> starts(count);
    for (int64_t text = 0, i = 0; i < count; ++text) {
      scored.starts.push_back(i);
      scored.sizes.push_back(block.windows(chunk.sizes[text]));
      for (int64_t t = chunk.starts[text] - block.left, end = i + scored.sizes.back(); i < end;) {
        scored.slots[i] = i;
        scored.origin[i] = chunk.origin[t] + block.left;
        starts[i++] = gathered.by_position.data() + t++;
      }
    }
    const Scratch scores(count * block.count * sizeof(T) + kOverread);
    for (int64_t i = 0; i < count; i += kWindowGroup) {
      score_group(block, copy, starts.data() + i, std::min(kWindowGroup, count - i),
                  scores.as<T>() + i * block.count);
    }
    block.width = 1, block.left = block.right = 0;
    pool(scored, block, scores.as<T>(), count, block.count);
  }

  void score_group(const Filters<T>& block, bool copy, const T* const* const* starts, int64_t count,
                   T* scores) const {
    const int64_t width = block.width, span = width * dim;
    if (!copy) {
      return kernels.score(
          {starts, block.weights, count, block.count, width, dim, scores, block.count});
    }
    const Scratch memory(count * span * sizeof(T));
    const int64_t tap_step = block.conv1d ? 1 : dim, step = block.conv1d ? width : 1;
    const T* copies[kWindowGroup];
    const T* const* copy_starts[kWindowGroup];
    for (int64_t i = 0; i < count; ++i) {
      T* window = memory.as<T>() + i * span;
      copies[i] = window, copy_starts[i] = copies + i;
      for (int64_t tap = 0; tap < width; ++tap, window += tap_step) {
        const T* row = starts[i][tap];
        for (int64_t d = 0; d < dim; ++d) window[d * step] = row[d];
      }
    }
    kernels.score({copy_starts, block.weights, count, block.count, 1, span, scores, block.count});
  }

  // The block's projections are `count` consecutive rows.
  void pool(const Chunk& chunk, const Filters<T>& block, const T* rows, int64_t count,
            int64_t columns) const {
    const Scratch pointers(count * sizeof(void*));
    const void** projections = pointers.as<const void*>();
    for (int64_t slot = 0; slot < count; ++slot) projections[slot] = rows + slot * columns;
    T bias[kLargestBlock] = {};
    if (block.bias) std::copy_n(block.bias, block.count, bias);
    const bool beyond_cache = count * columns * sizeof(T) > kCachedBytes;
    chunk.pool(kernels, block, bias, projections, beyond_cache, features, windows, stride);
  }
};

}  // namespace

template <class T>
void conv_pool_forward(const Context& context, const Texts& texts, std::vector<Filters<T>> layers,
                       T* features, int32_t* windows) {
  if (texts.batch == 0) return;
  const int64_t stride = count_features(layers), taps = count_taps(layers), dim = texts.dim;
  const int64_t chunks = count_chunks(texts, layers, positions_per_chunk(texts));
  const std::pair<int64_t, int64_t> sampled = fullest_chunk(texts, chunks);
  Chunk sample(texts, sampled.first, sampled.second, layers);
  std::vector<Route> routes;
  std::vector<Scratch> transposed(layers.size());
  for (auto& layer : layers) {
    const Route route = routes.emplace_back(choose_route(context, layer, sample, dim));
    if (route != Route::projected && route != Route::copied) {
      make_tap_major(context, layer, dim, transposed[layer.layer]);
    }
  }

  const double vectors = double(taps) / context.kernels<T>().lanes + layers.size();
  const Threads threads =
      context.threads.for_work((texts.batch * texts.length + 8) * vectors * (dim + 8));
  const auto any_takes = [&](Route route) {
    return std::count(routes.begin(), routes.end(), route);
  };
  const int64_t planned = any_takes(Route::bfloat16) ? kPlannedThreads : threads.count();
  const auto blocks = split(layers, dim, [&](const Filters<T>& layer) {
    const Route route = routes[layer.layer];
    if (route == Route::screened_in_tiles) return block_size(1, 0, stride, planned);
    // The matrix units lose more to a narrow product than to the cache.
    if (route == Route::bfloat16 || route == Route::screened_in_bfloat16) return kLargestBlock;
    const int64_t rows = route == Route::direct || route == Route::copied ? 0 : sample.ids.size();
    return block_size(layer.width, (rows + dim) * sizeof(T), stride, planned);
  });

  // Tiles share no tokens, and take more memory than rows do.
  const int64_t fewest =
      any_takes(Route::screened_in_tiles) ? count_chunks(texts, layers, kShortChunk) : chunks;
  run_chunks(
      texts, std::max(fewest, chunks_to_occupy(planned, texts, blocks.size())), blocks.size(),
      threads,
      [&](int64_t begin, int64_t end) {
        const bool is_sample = std::pair(begin, end) == sampled;
        return Gathered<T>(context, texts,
                           is_sample ? std::move(sample) : Chunk(texts, begin, end, layers), layers,
                           routes);
      },
      [&](const Gathered<T>& gathered, int64_t task) {
        const Filters<T>& block = blocks[task];
        const Pooler<T> pooler{context, gathered, dim, features, windows, stride};
        const Route taken = pooler.run(routes[block.layer], block);
        if (context.route_probe) context.route_probe->saw(taken);
      });
}

template void conv_pool_forward(const Context&, const Texts&, std::vector<Filters<float>>, float*,
                                int32_t*);
template void conv_pool_forward(const Context&, const Texts&, std::vector<Filters<double>>, double*,
                                int32_t*);

}  // namespace fastcnn
