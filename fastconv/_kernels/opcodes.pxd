# The post-ops that kernels know; activations.pxd computes them. x is the value, and a the operand.

cpdef enum Opcode:
    CLIP         # to [alpha, beta]
    OPEN_CLIP    # the same, with a gradient of zero at the bounds
    ADD          # x + alpha * a
    MUL
    DIV
    MINIMUM
    MAXIMUM
    PRELU        # a is the slope
    LEAKY_RELU   # alpha is the slope
    ELU
    SIGMOID
    TANH
    SILU
    GELU
    GELU_TANH
    HARDSIGMOID  # alpha * x + beta, clipped to [0, 1]
    HARDSWISH
    MISH
    SOFTPLUS
    EXP
    LOG
    SQRT
    SQUARE
    ABS
    ROUND
    POW          # alpha is the exponent
