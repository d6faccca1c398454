// Which threads the kernels run on beside PyTorch's own operators, which use OpenMP.
//
// OpenMP's threads spin for milliseconds after each parallel region. On an idle machine the kernels
// should run on those very threads: a second pool would compete with them, which made a training
// step 10-60% slower on two cores of Zen 3. But when cores are short, a thread spins while the one
// that it waits for cannot run, and every region stalls, PyTorch's own too.
//
// So the kernels run on OpenMP and watch for stalls. After some, and whenever there are more
// threads than usable CPUs, they move to the core's pool for a while and stop OpenMP from spinning.
#pragma once

#include "core/threads.h"

namespace fastcnn::ops {

// As many threads as `torch.get_num_threads()`, of the kind that suits the machine just now.
Threads torch_threads();

// While one exists, PyTorch's operators that this thread calls start no others.
class OnlyThisThread {
 public:
  OnlyThisThread();
  OnlyThisThread(const OnlyThisThread&) = delete;
  ~OnlyThisThread();

 private:
  int threads_before_ = 1;
};

}  // namespace fastcnn::ops
