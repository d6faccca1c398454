// Parallel loops, and a pool of threads that never waits for a thread to start.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <exception>

namespace fastcnn {

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// How many threads can run at once, given this thread's affinity and the container's CPU quota.
// It reads the quota from files under `root`, which only tests change.
int64_t usable_cpus(const char* root = "");

// Names the calling thread in `top` and in debuggers, in at most 15 characters.
void name_thread(const char* name);

// A parallel loop in progress. Each thread that joins it claims one task at a time.
struct Loop {
  int64_t tasks;
  const void* task;
  void (*call)(const void* task, int64_t index);
  std::atomic<int64_t> next{0};
  std::atomic<bool> failed{false};
  std::exception_ptr failure = nullptr;  // the first that a task threw, which ends the loop

  bool has_unclaimed() const { return next.load(std::memory_order_relaxed) < tasks; }
  void run_unclaimed() noexcept;
};

// Calls `loop.run_unclaimed()` on 1 to `threads` threads, and returns when those calls have.
using Runner = void (*)(Loop& loop, int64_t threads);

// The core's own runner. The caller runs tasks itself, and helper threads join in if the system
// lets them run in time. So when another program has the cores, a loop takes about as long as on
// one thread. Any number of threads may call it at once, and a forked child starts its own helpers.
void run_on_pool(Loop& loop, int64_t threads);

// Permission to use some number of threads, the caller's included. Loops may nest.
class Threads {
 public:
  explicit Threads(int64_t count, Runner runner = run_on_pool)
      : count_(std::max<int64_t>(count, 1)), runner_(runner) {}

  int64_t count() const { return count_; }

  // As many of them as `work` elementary operations deserve: about 5 us of work for each.
  Threads for_work(double work) const {
    return Threads(static_cast<int64_t>(std::min<double>(work / 32768, count_)), runner_);
  }

  // Runs task(0) .. task(tasks - 1), each on whichever thread is free. Results must not depend on
  // which that is: this is what makes the kernels deterministic. A task's exception is rethrown.
  template <class Task>
  void run_tasks(int64_t tasks, const Task& task) const {
    const int64_t threads = std::min(count_, tasks);
    if (threads <= 1) {
      for (int64_t i = 0; i < tasks; ++i) task(i);
      return;
    }
    Loop loop{tasks, &task,
              [](const void* task, int64_t i) { (*static_cast<const Task*>(task))(i); }};
    runner_(loop, threads);
    if (loop.failure) std::rethrow_exception(loop.failure);
  }

  // Runs body(begin, end) over [0, size) in pieces of `grain`.
  template <class Body>
  void run_ranges(int64_t size, int64_t grain, const Body& body) const {
    run_tasks(ceil_div(size, grain),
              [&](int64_t i) { body(i * grain, std::min(size, (i + 1) * grain)); });
  }

 private:
  int64_t count_;
  Runner runner_;
};

}  // namespace fastcnn
