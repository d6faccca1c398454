// Letting other Python threads run during native work.
#pragma once

#include <Python.h>
#include <unistd.h>

namespace fastcnn::python {

// As pybind11's gil_scoped_release, which aborts the process if a daemon thread is inside one when
// the program ends.
class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  WithoutGil(const WithoutGil&) = delete;

  ~WithoutGil() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      // Python is ending this thread by unwinding its stack, which would free Python objects
      // without the GIL. So it waits here for the process to end, as Python 3.14 has it do.
      while (true) pause();
    }
  }

 private:
  PyThreadState* const state_;
};

}  // namespace fastcnn::python
