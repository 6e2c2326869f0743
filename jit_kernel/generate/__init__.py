"""`generate()` with each decode step as one CUDA graph. Only patched models of transformers import this.

One forward is recorded as a list of calls (`record`, `tape`), with our own kernels for attention and experts
(`attention`, `experts`). Rules fuse that list (`fuse`), the small ops that are left become generated kernels (`glue`),
and `graph` captures the result. `decoder` replays it on the layers' state (`cache`, `states`) for as long as the model
is unchanged (`guards`), from our loop or from transformers' (`loop`, `generate`).
"""
