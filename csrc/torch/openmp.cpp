#include "openmp.h"

#include <dlfcn.h>
#include <pthread.h>
#include <torch/csrc/stable/ops.h>

#include <chrono>
#include <thread>

namespace fastcnn::ops {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// Waking a thread takes under 0.1 ms. Waiting for the scheduler's next turn takes milliseconds.
constexpr Clock::duration kShortestStall = 500us;
// Stalls may take one part in this many of the time, and this much on top.
constexpr int kStallShare = 20;
constexpr Clock::duration kStallAllowance = 10ms;
// Trying OpenMP again loses some tens of milliseconds if the machine is still busy.
constexpr Clock::duration kTimeOnPool = 2s;

// A function of the OpenMP runtime that PyTorch has loaded, or null.
template <class Function>
Function* find(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_DEFAULT, name));
}

// LLVM's and Intel's runtimes have GNU's functions too, but yield when they spin and survive forks.
const bool is_gnu = !find<void()>("__kmpc_fork_call");
const auto gnu_parallel = find<void(void (*)(void*), void*, unsigned, unsigned)>("GOMP_parallel");
const auto pause_resources = find<int(int)>("omp_pause_resource_all");
const auto count_processors = find<int()>("omp_get_num_procs");
const auto get_max_threads = find<int()>("omp_get_max_threads");
const auto set_max_threads = find<void(int)>("omp_set_num_threads");
const auto thread_binding = find<int()>("omp_get_proc_bind");

// OMP_PROC_BIND confines the caller to one core, and the pool's threads would inherit that.
const bool is_pinned = thread_binding && thread_binding() != 0;
const int64_t cpus = usable_cpus();
// Read now, as the runtime did when it was loaded: a later call would follow the thread's affinity.
const int64_t openmp_cpus = count_processors ? count_processors() : 0;

std::atomic<bool> on_pool{false};

// GNU's runtime hardly spins while it has more threads than CPUs (see GOMP_SPINCOUNT in its
// manual). This gives it that many, in a second team that sleeps until the calling thread ends.
// Unlike fewer threads for PyTorch, that changes no setting of the user's and no result.
void stop_spinning(int64_t threads) {
  if (!is_gnu || !gnu_parallel) return;
  const int64_t spare = openmp_cpus - threads;
  // A process that uses few of a large machine's CPUs should not start a thread for each.
  if (spare >= 0 && spare <= threads) gnu_parallel([](void*) {}, nullptr, spare + 2, 0);
}

void move_to_pool(int64_t threads) {
  if (is_pinned || on_pool.exchange(true)) return;
  try {
    std::thread([threads] {
      name_thread("fastcnn-no-spin");
      stop_spinning(threads);
      std::this_thread::sleep_for(kTimeOnPool);
      on_pool = false;
    }).detach();
  } catch (const std::system_error&) {  // no thread to be had: stay on the pool, which needs none
  }
}

// Whether this thread's stalls, this one included, are over what is allowed.
bool stalls_too_much(Clock::duration stall) {
  thread_local Clock::time_point forgiven_at;  // when enough time will have passed for them all
  const Clock::time_point now = Clock::now();
  forgiven_at = std::max(forgiven_at, now) + stall * kStallShare;
  const Clock::time_point limit = now + kStallAllowance * kStallShare;
  if (forgiven_at <= limit) return false;
  forgiven_at = limit + kTimeOnPool;  // so that one stall is enough when OpenMP is tried again
  return true;
}

void run_on_openmp(Loop& loop, int64_t threads) {
  std::atomic<Clock::duration> longest_work{0s};
  const Clock::time_point start = Clock::now();
  torch::stable::parallel_for(0, threads, 1, [&](int64_t, int64_t) {
    const Clock::time_point joined = Clock::now();
    loop.run_unclaimed();
    const Clock::duration work = Clock::now() - joined;
    Clock::duration longest = longest_work;
    while (work > longest && !longest_work.compare_exchange_weak(longest, work)) continue;
  });
  const Clock::duration stall = Clock::now() - start - longest_work.load();
  if (stall > kShortestStall && stalls_too_much(stall)) {
    move_to_pool(torch::stable::get_num_threads());
  }
}

// GNU's runtime would have a forked child wait for ever for its parent's threads. Ending them first
// mends that, for PyTorch's operators too, and both processes start new ones when they need them.
[[maybe_unused]] const int fork_handler = pthread_atfork(
    [] {
      constexpr int kSoftPause = 1;
      if (is_gnu && pause_resources) pause_resources(kSoftPause);
    },
    nullptr, [] { on_pool = on_pool || (is_gnu && !pause_resources); });

}  // namespace

Threads torch_threads() {
  const int64_t threads = torch::stable::get_num_threads();
#ifdef __SANITIZE_THREAD__  // it cannot see how OpenMP's threads wait for each other
  return Threads(threads, run_on_pool);
#endif
  if (threads > cpus) move_to_pool(threads);
  return Threads(threads, on_pool ? run_on_pool : run_on_openmp);
}

// OpenMP keeps this setting for each thread.
OnlyThisThread::OnlyThisThread() {
  torch::stable::get_num_threads();  // on a new thread, PyTorch's first call would overwrite it
  if (!set_max_threads) return;
  threads_before_ = get_max_threads();
  set_max_threads(1);
}

OnlyThisThread::~OnlyThisThread() {
  if (set_max_threads) set_max_threads(threads_before_);
}

}  // namespace fastcnn::ops
