"""A stand-in for a GPU that is not there: Triton compiles for it, and launches do nothing."""

from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget

from fastcnn.backends import triton as backend
from fastcnn.backends.support import gpu
from tests.gpu import emulation


def _nothing(*_):
    pass


def pretend_gpu(capability):
    """For the rest of this process. Returns a list of the kernels, which grows as they load."""
    kernels = []
    utilities = SimpleNamespace(
        get_device_properties=lambda device: {"max_shared_mem": 1 << 20},
        load_binary=lambda *_: (object(), 0, 0, 0, 1024),
        unload_module=_nothing,
    )
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        launcher_cls=lambda source, metadata: _nothing,
        utils=utilities,
    )
    triton.runtime.driver.set_active(driver)
    load = triton.compiler.CompiledKernel._init_handles

    def load_and_note(kernel):
        if kernel.module is None:
            kernels.append(kernel)
        load(kernel)

    triton.compiler.CompiledKernel._init_handles = load_and_note
    backend.why_not = lambda device_type, dtype: gpu.why_not_dtype(dtype)
    emulation.skip_self_checks(setattr)  # they would find that nothing ran
    return kernels
