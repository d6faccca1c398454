// LRN in tiles that stay in cache.
#include "core/lrn.h"

#include "core/memory.h"

namespace fastcnn {
namespace {

// Elements in a tile. Channels-first tiles are larger, to keep their strided runs long.
constexpr int64_t kChannelsLastTile = 1 << 12, kChannelsFirstTile = 1 << 15;
constexpr int64_t kTaskElements = 1 << 19;  // 2 MB: threads fault different huge pages

// `rows` runs of `count` elements, `pitch` apart, from element `offset` of a tensor.
struct Region {
  int64_t offset, rows, count, pitch;
};

// One thread's pass over tiles of at most `positions` output positions. Forward if `grad` is null.
template <class T>
class Tiler {
 public:
  Tiler(const Kernels<T>& kernels, const LrnOptions& options, Storage storage, int64_t channels,
        int64_t positions, const void* x, const void* grad, void* out)
      : kernels_(kernels),
        options_(options),
        storage_(storage),
        channels_(channels),
        x_(static_cast<const char*>(x)),
        grad_(static_cast<const char*>(grad)),
        out_(static_cast<char*>(out)) {
    job_.before = std::min(options.size / 2, channels - 1);
    job_.after = std::clamp<int64_t>((options.size - 1) / 2, 0, channels - 1);
    job_.alpha = T(options.alpha / std::max<int64_t>(options.size, 1));
    job_.beta = options.beta;
    job_.k = T(options.k);
    // Zeros lie between channels-channels_last positions, or above and below the channels-first
    // rows.
    const int64_t gap = round_up(job_.before, 16);
    job_.scratch_pitch = options.channels_last ? channels + gap : positions;
    job_.shift = options.channels_last ? 1 : positions;
    const int64_t margin = options.channels_last ? gap : round_up(job_.before * positions, 16);
    const int64_t inside = job_.scratch_pitch * (options.channels_last ? positions : channels);
    const int64_t padded = round_up(inside, 16) + margin;
    const int64_t tile = round_up(channels * positions, 16);
    const int64_t input = tile * std::max<int64_t>(options.pool, 1);

    memory_ = Scratch((margin + 3 * padded + 3 * tile + 2 * input) * sizeof(T));
    job_.squares = memory_.as<T>() + margin;
    job_.shares = job_.squares + padded;
    job_.direct = job_.shares + padded;
    std::fill(memory_.as<T>(), grad ? job_.direct : job_.shares, T(0));
    pooled_ = job_.direct + padded;
    pooled_grad_ = pooled_ + tile;
    wide_grad_ = pooled_grad_ + tile;
    wide_x_ = wide_grad_ + tile;
    wide_out_ = wide_x_ + input;
  }

  // `input` and `output` are a tile's place in x and in y.
  void run(const Region& input, const Region& output) {
    const Region& target = grad_ ? input : output;
    const T* x = fetch(x_, input, wide_x_);
    const T* grad = grad_ ? fetch(grad_, output, wide_grad_) : nullptr;
    T* out = storage_ == Storage::native ? reinterpret_cast<T*>(out_) + target.offset : wide_out_;
    const int64_t pool = options_.pool, rows = output.rows;
    if (pool == 0) {
      normalise(output, x, grad, out);
    } else if (!grad && options_.size == 0) {
      kernels_.relu_pool(x, rows, pool, channels_, out);
    } else {
      kernels_.relu_pool(x, rows, pool, channels_, pooled_);
      if (options_.size > 0) normalise(output, pooled_, grad, grad ? pooled_grad_ : out);
      const T* upstream = options_.size > 0 ? pooled_grad_ : grad;
      if (grad) kernels_.relu_pool_backward(x, pooled_, upstream, rows, pool, channels_, out);
    }
    if (storage_ == Storage::native) return;
    const Region runs = joined(target);
    for (int64_t r = 0; r < runs.rows; ++r) {
      kernels_.narrow(out + r * runs.count, runs.count, storage_,
                      out_ + (runs.offset + r * runs.pitch) * item_size<T>(storage_));
    }
  }

 private:
  // As one long run, if there are no gaps between the runs.
  static Region joined(const Region& region) {
    if (region.pitch != region.count) return region;
    return {region.offset, 1, region.rows * region.count, region.rows * region.count};
  }

  // The region in the type computed in: in place, or converted into `wide`.
  const T* fetch(const char* tensor, const Region& region, T* wide) const {
    if (storage_ == Storage::native) return reinterpret_cast<const T*>(tensor) + region.offset;
    const Region runs = joined(region);
    for (int64_t r = 0; r < runs.rows; ++r) {
      kernels_.widen(tensor + (runs.offset + r * runs.pitch) * item_size<T>(storage_), storage_,
                     runs.count, wide + r * runs.count);
    }
    return wide;
  }

  void normalise(Region region, const T* x, const T* grad, T* out) {
    if (storage_ != Storage::native) region.pitch = region.count;
    if (job_.scratch_pitch == region.count) region = joined(region);
    job_.rows = region.rows;
    job_.count = region.count;
    job_.pitch = region.pitch;
    grad ? kernels_.lrn_backward(job_, x, grad, out) : kernels_.lrn_forward(job_, x, out);
  }

  const Kernels<T>& kernels_;
  const LrnOptions& options_;
  const Storage storage_;
  const int64_t channels_;
  const char *x_, *grad_;
  char* out_;
  LrnJob<T> job_{};
  Scratch memory_;
  T *pooled_, *pooled_grad_, *wide_grad_, *wide_x_, *wide_out_;
};

}  // namespace

template <class T>
void lrn(const Context& context, const LrnOptions& options, const LrnInput& x, const void* grad,
         void* out) {
  const bool channels_last = options.channels_last;
  const int64_t pool = std::max<int64_t>(options.pool, 1), channels = x.channels;
  int64_t samples = x.samples, length = x.length;
  if (channels_last && length % pool == 0) length *= std::exchange(samples, 1);

  const int64_t out_length = length / pool;
  const int64_t fitting = channels_last ? ceil_div(kChannelsLastTile, channels)
                                        : std::max<int64_t>(kChannelsFirstTile / channels, 512);
  const int64_t positions = std::min(
      out_length,
      round_up(ceil_div(out_length, ceil_div(out_length, fitting)), channels_last ? 1 : 16));
  const int64_t tiles = ceil_div(out_length, positions);
  const Threads threads = context.threads.for_work(2.0 * samples * length * channels);
  const int64_t grain = std::min(ceil_div(kTaskElements, positions * pool * channels),
                                 ceil_div(samples * tiles, threads.count()));

  threads.run_ranges(samples * tiles, grain, [&](int64_t begin, int64_t end) {
    Tiler<T> tiler(context.kernels<T>(), options, x.storage, channels, positions, x.data, grad,
                   out);
    for (int64_t i = begin; i < end; ++i) {
      const int64_t sample = i / tiles, first = i % tiles * positions;
      const int64_t count = std::min(positions, out_length - first);
      if (!channels_last) {
        const Region tile{sample * channels * length + first, channels, count, length};
        tiler.run(tile, tile);
        continue;
      }
      tiler.run({(sample * length + first * pool) * channels, count * pool, channels, channels},
                {(sample * out_length + first) * channels, count, channels, channels});
      if (grad && first + count == out_length) {  // positions past the last whole pool
        const int64_t row = channels * item_size<T>(x.storage);
        std::memset(static_cast<char*>(out) + (sample * length + out_length * pool) * row, 0,
                    length % pool * row);
      }
    }
  });
}

template void lrn<float>(const Context&, const LrnOptions&, const LrnInput&, const void*, void*);
template void lrn<double>(const Context&, const LrnOptions&, const LrnInput&, const void*, void*);

}  // namespace fastcnn
