"""The compiled back end, which turns a step into machine code through llvmlite.

`lowering` writes the step in a few primitives on matrices, `fusion` groups those into loops,
`kernels` writes each loop as LLVM IR, and `machine` compiles and calls it.
"""
