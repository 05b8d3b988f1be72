"""Torch plumbing that knows nothing of models, planners or objectives.

- `capture_guard`: detects that a captured CUDA graph no longer matches the Python code.
- `compilation`: `torch.compile` with an eager fallback.
- `cuda_graph`: graph capture, replay and static buffers.
- `pytree`: map, select and stack over nested tensors.
- `seeding`: scoped seeding of torch's global generators.
- `torch_internals`: every private torch API in use, apart from the ensemble's kernels.
- `user_function`: calls of a user's function, with shape, type and mutation checks.
"""
