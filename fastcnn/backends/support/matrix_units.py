"""Whether this processor multiplies faster in bfloat16: see csrc/core/matrix_units.h."""

import torch

from fastcnn.torch_private import may_use_amx


def bfloat16_speedup(level: str) -> float:
    """Of PyTorch's large matrix products over float32's, or 0 where there is none.

    AMX's figure is `torch.mm` of 1024 x 320 x 2304 on a Xeon. The others are the least that their
    instructions give: two products in each lane.
    """
    has: dict[str, bool] = getattr(torch.cpu, "get_capabilities", dict)()  # older releases lack it
    if not torch.backends.mkldnn.is_available():
        return 0
    if level == "avx512" and has.get("amx_bf16"):
        return 8 if may_use_amx() else 0
    # Only AMD has SSE4a. On Intel's recent cores, as where a virtual machine hides their AMX,
    # AVX512-BF16 is slower than float32.
    on_amd = level == "avx512" and has.get("avx512_bf16") and has.get("sse4a")
    return 2 if on_amd or has.get("bf16") else 0
