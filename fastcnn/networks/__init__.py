"""A classifier's networks as torch modules. `build` and `scorer` import torch."""
