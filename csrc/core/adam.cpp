#include "core/adam.h"

#include <stdexcept>
#include <string>
#include <tuple>
#include <vector>

namespace fastcnn {
namespace {

constexpr int64_t kRowsPerPeak = 32;
constexpr int32_t kNoSlot = -1;
constexpr int64_t kTaskRows = 2048;
constexpr int64_t kPrefetchFloats = 1024;  // how far ahead; 512 to 2,048 time alike on Zen 4
constexpr double kInfinity = std::numeric_limits<double>::infinity();

// What the two moments have decayed by since a stamp. Moving rows have few distinct stamps.
class Decays {
 public:
  explicit Decays(const AdamStep& step) : step_(step) {
    std::fill_n(known_, kRemembered, Known{step.clock1, step.clock2, {1, 1}});
  }

  std::pair<float, float> since(const AdamStamp& stamp) {
    Known& known = known_[static_cast<int64_t>(stamp.steps) & (kRemembered - 1)];
    if (known.clock1 != stamp.clock1 || known.clock2 != stamp.clock2) {
      known = {stamp.clock1,
               stamp.clock2,
               {std::exp(step_.clock1 - stamp.clock1), std::exp(step_.clock2 - stamp.clock2)}};
    }
    return known.decays;
  }

 private:
  static constexpr int kRemembered = 128;  // a power of two
  struct Known {
    double clock1, clock2;
    std::pair<float, float> decays;
  } known_[kRemembered];
  const AdamStep& step_;
};

struct Stepper : AdamTable {
  AdamStep step;
  const float* values;  // of the gradient
  int32_t* next_slot;   // by position in the gradient: the same row's next position

  // Chains each row's positions in order, so that repeats are summed the same way every time.
  void index_gradient(const int64_t* grad_rows, int64_t count) const {
    for (int64_t i = 0; i < count; ++i) {
      if (grad_rows[i] < 0 || grad_rows[i] >= rows) {
        throw std::out_of_range("the gradient's row " + std::to_string(grad_rows[i]) +
                                " is outside the table's " + std::to_string(rows) + " rows");
      }
    }
    for (int64_t i = count; i-- > 0;) {
      next_slot[i] = std::exchange(slots[grad_rows[i]], static_cast<int32_t>(i));
      levels[grad_rows[i]] = peaks[grad_rows[i] / kRowsPerPeak] = kInfinity;
    }
  }

  // Lists the moving rows of [begin, end). A block that has none gets its true peak and is skipped
  // from then on, until a gradient or a higher learning rate wakes it.
  int64_t find_moving(int64_t begin, int64_t end, int64_t* moving) const {
    const double rest_level = step.rest_level;
    int64_t count = 0;
    for (int64_t first = begin; first < end; first += kRowsPerPeak) {
      double& peak = peaks[first / kRowsPerPeak];
      if (peak < rest_level) continue;
      const int64_t before = count, last = std::min(first + kRowsPerPeak, end);
      for (int64_t row = first; row < last; ++row) {
        moving[count] = row;
        count += levels[row] >= rest_level;
      }
      peak = count > before ? kInfinity : *std::max_element(levels + first, levels + last);
    }
    return count;
  }

  // The row's gradient, summed into `sum` if it came in several parts. Null if it has none.
  const float* take_gradient(int64_t row, std::vector<float>& sum) const {
    int64_t slot = std::exchange(slots[row], kNoSlot);
    if (slot == kNoSlot) return nullptr;
    const float* first = values + slot * width;
    if (next_slot[slot] == kNoSlot) return first;
    sum.assign(first, first + width);
    while ((slot = next_slot[slot]) != kNoSlot) {
      for (int64_t i = 0; i < width; ++i) sum[i] += values[slot * width + i];
    }
    return sum.data();
  }

  void step_rows(const LevelKernels& kernels, int64_t begin, int64_t end) const {
    int64_t moving[kTaskRows];
    const int64_t count = find_moving(begin, end, moving);
    const int64_t rows_ahead = ceil_div(kPrefetchFloats, width);
    Decays decays(step);
    std::vector<float> sum;
    AdamRow job{width,           float(step.gain1),     float(step.gain2),
                float(step.eps), float(step.step_size), float(step.root_scale)};
    for (int64_t i = 0; i < count; ++i) {
      const int64_t row = moving[i], upcoming = moving[std::min(i + rows_ahead, count - 1)];
      __builtin_prefetch(stamps + upcoming);
      __builtin_prefetch(slots + upcoming);
      job.ahead = (upcoming - row) * width;
      AdamStamp& stamp = stamps[row];
      job.weights = weights + row * width;
      job.mean = mean + row * width;
      job.square = square + row * width;
      job.grad = take_gradient(row, sum);
      std::tie(job.decay1, job.decay2) = decays.since(stamp);
      const AdamMotion motion = kernels.adam_row(job);

      if (job.grad) stamp = {step.clock1, step.clock2, step.steps};
      const double age = step.steps + 1 - stamp.steps;
      const double size_squared = std::clamp<double>(motion.weights_squared / width, 1e-74, 1);
      const double level = std::log(motion.speed_squared / (size_squared * age * age)) / 2;
      levels[row] = std::isnan(level) ? kInfinity : level + step.fade_clock;
    }
  }
};

}  // namespace

void adam_rows(const Context& context, const AdamStep& step, const AdamTable& table,
               const SparseGradient& gradient) {
  const LevelKernels& kernels = kernels_at(context.level);
  if (gradient.count > std::numeric_limits<int32_t>::max()) {
    throw std::length_error("a sparse gradient may have at most 2^31 - 1 rows: coalesce it");
  }
  std::vector<int32_t> next_slot(gradient.count);
  const Stepper stepper{table, step, gradient.values, next_slot.data()};
  stepper.index_gradient(gradient.rows, gradient.count);

  // Frequent rows lie together, so the tasks are many and small.
  const Threads threads = context.threads.for_work(table.rows * table.width);
  const int64_t grain =
      std::min(kTaskRows, round_up(ceil_div(table.rows, 16 * threads.count()), kRowsPerPeak));
  threads.run_ranges(table.rows, grain,
                     [&](int64_t begin, int64_t end) { stepper.step_rows(kernels, begin, end); });
}

}  // namespace fastcnn
