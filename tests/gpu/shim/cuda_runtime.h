// For tests only: enough of CUDA to run the kernels' own source on the host.
//
// Blocks run one after another. A block's threads are fibers, each of which runs until it must wait
// for others, so a missing barrier reads stale data. Alternate blocks run their threads in reverse,
// and a barrier or shuffle that some thread never reaches fails the launch.
#pragma once

#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#define __host__
#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __forceinline__ inline
#define __shared__ static

struct dim3 {
  unsigned x;
  dim3(unsigned size = 1) : x(size) {}
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
struct alignas(16) float4 {
  float x, y, z, w;
};
inline dim3 threadIdx, blockIdx;

namespace shim {

struct Meeting {
  unsigned arrived = 0, round = 0;
  uint64_t offers[2][1024];  // by the round's parity: one thread may already be in the next
};

struct Fiber {
  static constexpr size_t kStack = 1 << 16;
  ucontext_t context;
  std::unique_ptr<char[]> stack{new char[kStack]};
  const Meeting* waiting_for;
  unsigned round;
  bool finished;
};

inline std::mutex mutex;
inline std::function<void()> body;
inline std::vector<Fiber> fibers(1024);
inline std::vector<Meeting> meetings(33);  // each warp's, and the block's
inline ucontext_t scheduler;
inline unsigned threads;
inline bool stopped;
inline thread_local std::string message;

[[noreturn]] inline void stop(const char* reason) {
  message += reason;
  stopped = true;
  setcontext(&scheduler);
  __builtin_unreachable();
}

// Waits for `members` threads and returns what each offered.
inline const uint64_t* meet(Meeting& meeting, unsigned members, uint64_t offer) {
  Fiber& fiber = fibers[threadIdx.x];
  uint64_t* offers = meeting.offers[meeting.round % 2];
  offers[threadIdx.x % members] = offer;
  fiber.waiting_for = &meeting;
  fiber.round = meeting.round;
  if (++meeting.arrived == members) meeting.arrived = 0, ++meeting.round;
  swapcontext(&fiber.context, &scheduler);
  return offers;
}

inline const uint64_t* meet_warp(uint64_t offer) {
  return meet(meetings[threadIdx.x / 32], 32, offer);
}

inline void run_fiber() {
  body();
  fibers[threadIdx.x].finished = true;
}

inline void run_block() {
  for (Meeting& meeting : meetings) meeting.arrived = 0;
  for (unsigned i = 0; i < threads; ++i) {
    Fiber& fiber = fibers[i];
    getcontext(&fiber.context);
    fiber.context.uc_stack = {fiber.stack.get(), 0, Fiber::kStack};
    fiber.context.uc_link = &scheduler;
    makecontext(&fiber.context, run_fiber, 0);
    fiber.waiting_for = nullptr;
    fiber.finished = false;
  }
  for (unsigned left = threads; left && !stopped;) {
    bool moved = false;
    for (unsigned i = 0; i < threads && !stopped; ++i) {
      threadIdx.x = blockIdx.x % 2 ? threads - 1 - i : i;
      Fiber& fiber = fibers[threadIdx.x];
      if (fiber.finished || (fiber.waiting_for && fiber.waiting_for->round == fiber.round))
        continue;
      swapcontext(&scheduler, &fiber.context);
      moved = true;
      left -= fiber.finished;
    }
    if (!moved) message += "some threads wait for others that never arrive", stopped = true;
  }
}

template <class... Values>
void print(const char* format, Values... values) {
  char line[256];
  std::snprintf(line, sizeof line, format, values...);
  message += line;
}

template <class To, class From>
To bits_as(From from) {
  To to{};
  std::memcpy(&to, &from, std::min(sizeof to, sizeof from));
  return to;
}

}  // namespace shim

inline void __syncthreads() { shim::meet(shim::meetings[32], shim::threads, 0); }

inline int __syncthreads_or(int vote) {
  const uint64_t* votes = shim::meet(shim::meetings[32], shim::threads, vote != 0);
  return std::count(votes, votes + shim::threads, 1) > 0;
}

inline unsigned __ballot_sync(unsigned, int vote) {
  const uint64_t* votes = shim::meet_warp(vote != 0);
  unsigned mask = 0;
  for (int lane = 0; lane < 32; ++lane) mask |= unsigned(votes[lane]) << lane;
  return mask;
}

template <class T>
T __shfl_sync(unsigned, T value, int lane) {
  return shim::bits_as<T>(shim::meet_warp(shim::bits_as<uint64_t>(value))[lane]);
}

inline void atomicAdd(float* at, float value) { *at += value; }
inline void atomicMax(unsigned long long* at, unsigned long long value) {
  *at = std::max(*at, value);
}
inline int __ffs(unsigned mask) { return __builtin_ffs(int(mask)); }
inline unsigned __float_as_uint(float value) { return shim::bits_as<unsigned>(value); }
inline float __uint_as_float(unsigned bits) { return shim::bits_as<float>(bits); }
inline float rsqrtf(float value) { return float(1 / std::sqrt(double(value))); }
inline int min(int a, int b) { return std::min(a, b); }
inline int max(int a, int b) { return std::max(a, b); }

enum cudaError_t { cudaSuccess, cudaErrorLaunchFailure };
using cudaStream_t = void*;
struct cudaFuncAttributes {};
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

inline const char* cudaGetErrorString(cudaError_t) { return shim::message.c_str(); }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }

template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, Kernel) {
  return cudaSuccess;
}

template <class Kernel, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, Kernel kernel,
                               const Arguments&... arguments) {
  static_assert((sizeof(Arguments) + ...) <= 4096, "a kernel's arguments must fit in 4 KB");
  const std::lock_guard lock(shim::mutex);
  shim::body = [&] { kernel(arguments...); };
  shim::threads = config->blockDim.x;
  shim::stopped = false;
  shim::message.clear();
  for (blockIdx.x = 0; blockIdx.x < config->gridDim.x && !shim::stopped; ++blockIdx.x) {
    shim::run_block();
  }
  return shim::stopped ? cudaErrorLaunchFailure : cudaSuccess;
}

// What a kernel prints before a failed assertion becomes the launch's error.
#define printf shim::print
#undef assert
#define assert(condition) ((condition) ? void() : shim::stop("assertion failed: " #condition))
#define __noinline__
