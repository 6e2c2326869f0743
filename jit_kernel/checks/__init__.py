"""What each op accepts, and the one place that words its errors.

A launcher makes the same tests in C++, where they cost nothing; when one fails, these say why.
A check's annotated signature is also the schema of the op's `torch.ops.jit_kernel` form.
"""
