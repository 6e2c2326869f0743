"""Generates with a model, stock and then patched:  python examples/patch_transformers.py Qwen/Qwen3-0.6B"""

import sys
import time

import torch
from transformers import pipeline

import jit_kernel as jk

generate = pipeline("text-generation", sys.argv[1], dtype=torch.bfloat16)
for label in ("stock", "patched"):
    if label == "patched":
        print(jk.patch(generate))
    generate("Hello", max_new_tokens=2)  # first calls load the kernels
    start = time.perf_counter()
    [result] = generate("The capital of France is", max_new_tokens=16, do_sample=False)
    print(f"{label}, {time.perf_counter() - start:.2f} s: {result['generated_text']!r}")
