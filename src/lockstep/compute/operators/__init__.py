"""Deterministic kernels for the operators whose CUDA kernel in torch is not. `table.py` puts them in place.

Nearly all of torch's are backward kernels, in which many threads add to one cell in whatever order they arrive.
Each function here takes torch's kernel and then the operator's own arguments, and adds in a fixed order. They all:

- keep nothing between calls and, unless torch's kernel does, never wait for the GPU. So a CUDA graph can hold them.
- add in 32 bits or more, and multiply no matrices, which would round to TF32 and turn 0 * inf into NaN.
- return the memory layout that torch's kernel does, which compiled code relies on.

`convolutions.py` is another matter. It replaces one kernel on a CPU, and only for speed.
"""
