#include "core/threads.h"

#include <pthread.h>

#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>

namespace fastcnn {
namespace {

// Long enough to span the gap between two loops of one kernel, and short enough to leave the core
// to whoever else needs it.
constexpr std::chrono::microseconds kSpinTime{50};
constexpr int64_t kMostHelpers = 255;

// Lets one thread wait for a change that another makes to an atomic variable.
class Signal {
 public:
  template <class Condition>
  void wait_until(const Condition& holds) {
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    do {
      if (holds()) return;
#ifdef __x86_64__
      __builtin_ia32_pause();
#endif
    } while (std::chrono::steady_clock::now() < deadline);
    std::unique_lock lock(mutex_);
    asleep_ = true;
    changed_.wait(lock, holds);
    asleep_ = false;
  }

  void notify() {
    if (!asleep_) return;
    mutex_.lock(), mutex_.unlock();  // the waiter is now either asleep or past its wait
    changed_.notify_one();
  }

 private:
  std::atomic<bool> asleep_{false};
  std::mutex mutex_;
  std::condition_variable changed_;
};

// A thread of the pool. A caller reserves it and offers it a loop. If it has not accepted by the
// time the tasks are done, the caller takes the offer back instead of waiting.
class alignas(64) Helper {
 public:
  // False if another caller has it, or if the system allows no more threads.
  bool offer(Loop& loop) {
    if (reserved_.exchange(true)) return false;
    started_ = started_ || start();
    if (!started_) {
      reserved_ = false;
      return false;
    }
    finished_ = false;
    offered_ = &loop;
    work_.notify();
    return true;
  }

  void release() {
    const bool accepted = !offered_.exchange(nullptr);
    if (accepted) done_.wait_until([&] { return finished_.load(); });
    reserved_ = false;
  }

 private:
  bool start() {
    try {
      std::thread(&Helper::serve, this).detach();
      return true;
    } catch (const std::exception&) {
      return false;
    }
  }

  void serve() {
    name_thread("fastcnn-helper");
    while (true) {
      work_.wait_until([&] { return offered_ != nullptr; });
      if (Loop* loop = offered_.exchange(nullptr)) {
        loop->run_unclaimed();
        finished_ = true;
        done_.notify();
      }
    }
  }

  std::atomic<bool> reserved_{false}, finished_{false};
  std::atomic<Loop*> offered_{nullptr};
  bool started_ = false;  // belongs to whoever holds the reservation
  Signal work_, done_;
};

struct Pool {
  const int64_t size = std::min(usable_cpus() - 1, kMostHelpers);
  const std::unique_ptr<Helper[]> helpers = std::make_unique<Helper[]>(size);
};

// Never destroyed, since its threads outlive `main`. A forked child has none of them, so it
// abandons the pool that it inherits.
std::atomic<Pool*> current_pool{nullptr};
[[maybe_unused]] const int fork_handler =
    pthread_atfork(nullptr, nullptr, [] { current_pool = nullptr; });

// Takes no lock, because a fork could leave one locked for good.
Pool& shared_pool() {
  Pool* pool = current_pool;
  if (pool) return *pool;
  auto fresh = std::make_unique<Pool>();
  return current_pool.compare_exchange_strong(pool, fresh.get()) ? *fresh.release() : *pool;
}

}  // namespace

void name_thread([[maybe_unused]] const char* name) {
#ifdef __linux__
  pthread_setname_np(pthread_self(), name);
#endif
}

void Loop::run_unclaimed() noexcept {
  try {
    for (int64_t i; (i = next.fetch_add(1, std::memory_order_relaxed)) < tasks;) call(task, i);
  } catch (...) {
    if (!failed.exchange(true)) failure = std::current_exception();
    next = tasks;
  }
}

void run_on_pool(Loop& loop, int64_t threads) {
  Pool& pool = shared_pool();
  Helper* asked[kMostHelpers];
  int64_t count = 0;
  for (int64_t i = 0; i < pool.size && count + 1 < threads && loop.has_unclaimed(); ++i) {
    if (pool.helpers[i].offer(loop)) asked[count++] = &pool.helpers[i];
  }
  loop.run_unclaimed();
  while (count > 0) asked[--count]->release();
}

}  // namespace fastcnn
