"""How much of a GPU's memory JAX may use. It imports no JAX, so the commands can read it before JAX starts."""

# The rest of the card is for CUDA's context, NCCL's buffers and the kernels themselves.
COMMAND_MEMORY_SHARE = 0.92
