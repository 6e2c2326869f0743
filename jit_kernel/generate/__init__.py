"""`generate()` with each decode step as one CUDA graph. Only patched models of transformers import this.

One forward is recorded as a list of calls (`record`, `tape`), which rules fuse (`fuse`) and `graph` captures.
`decoder` runs that on a cache of ours (`cache`) for as long as the model is unchanged (`guards`), from our loop or
from transformers' (`loop`, `generate`).
"""
