// Tasks on torch's threads.
#pragma once

#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <atomic>
#include <exception>

namespace fastcnn {

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// How many threads `work` elementary operations deserve: about 5 us of work for each.
inline int64_t threads_for(double work) {
  const double most = torch::stable::get_num_threads();
  return static_cast<int64_t>(std::clamp(work / 32768, 1.0, most));
}

// Runs task(0) .. task(count - 1), each on whichever thread is free. Results must not depend on
// which that is: this is what makes the kernels deterministic.
template <class Task>
void run_tasks(int64_t count, int64_t threads, const Task& task) {
  threads = std::min(threads, count);
  if (threads <= 1) {
    for (int64_t i = 0; i < count; ++i) task(i);
    return;
  }
  std::atomic<int64_t> next{0};
  std::atomic<bool> failed{false};
  std::exception_ptr failure;  // carried out by hand, since parallel_for loses its message
  torch::stable::parallel_for(0, threads, 1, [&](int64_t, int64_t) {
    try {
      for (int64_t i; (i = next.fetch_add(1, std::memory_order_relaxed)) < count;) task(i);
    } catch (...) {
      if (!failed.exchange(true)) failure = std::current_exception();
      next = count;
    }
  });
  if (failure) std::rethrow_exception(failure);
}

// Runs body(begin, end) over [0, count) in pieces of `grain`.
template <class Body>
void run_ranges(int64_t count, int64_t grain, int64_t threads, const Body& body) {
  run_tasks(ceil_div(count, grain), threads,
            [&](int64_t i) { body(i * grain, std::min(count, (i + 1) * grain)); });
}

}  // namespace fastcnn
