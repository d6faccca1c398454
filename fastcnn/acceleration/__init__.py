"""`fastcnn.accelerate`: the fused kernels under a module that was written without them.

The module's own `forward` runs, while `call.Call` sees each PyTorch function that it calls. `rules`
say what the results of lookups, convolutions and the steps after them are, as `descriptions`. The
first call computes them all, and a `plan.Plan` notes which were needed for nothing but a max. Later
calls hand out `deferred` tensors for those, and `fusion` computes the maxima from the descriptions.
"""
