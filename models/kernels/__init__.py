"""The few operations that a device implements: `ops.Ops`, for CUDA and for the CPU."""
