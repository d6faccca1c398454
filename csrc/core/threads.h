// Parallel loops on a pool of threads that never waits for a thread to start.
//
// The caller runs tasks itself, and helper threads join in if the system lets them run in time. So
// when another program has the cores, a loop takes about as long as on one thread. Any number of
// threads may start loops at once, loops may nest, and a forked child starts its own helpers.
#pragma once

#include <algorithm>
#include <cstdint>

namespace fastcnn {

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// How many threads can run at once, given this thread's affinity and the container's CPU quota.
int64_t usable_cpus();

// Permission to use some number of threads, the caller's included.
class Threads {
 public:
  explicit Threads(int64_t count) : count_(std::max<int64_t>(count, 1)) {}

  int64_t count() const { return count_; }

  // As many of them as `work` elementary operations deserve: about 5 us of work for each.
  Threads for_work(double work) const {
    return Threads(static_cast<int64_t>(std::min<double>(work / 32768, count_)));
  }

  // Runs task(0) .. task(tasks - 1), each on whichever thread is free. Results must not depend on
  // which that is: this is what makes the kernels deterministic. A task's exception is rethrown.
  template <class Task>
  void run_tasks(int64_t tasks, const Task& task) const {
    if (std::min(count_, tasks) > 1) {
      return run_on_pool(tasks, &task,
                         [](const void* task, int64_t i) { (*static_cast<const Task*>(task))(i); });
    }
    for (int64_t i = 0; i < tasks; ++i) task(i);
  }

  // Runs body(begin, end) over [0, size) in pieces of `grain`.
  template <class Body>
  void run_ranges(int64_t size, int64_t grain, const Body& body) const {
    run_tasks(ceil_div(size, grain),
              [&](int64_t i) { body(i * grain, std::min(size, (i + 1) * grain)); });
  }

 private:
  void run_on_pool(int64_t tasks, const void* task, void (*call)(const void*, int64_t)) const;

  int64_t count_;
};

}  // namespace fastcnn
