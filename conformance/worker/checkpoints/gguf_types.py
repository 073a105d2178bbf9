"""ggml's types of tensor: their size, how they round weights, and how they round inputs."""

from typing import NamedTuple

from ..protocol.quantisation import Rounding


class GgmlType(NamedTuple):
    """One of the types that the `gguf` package can dequantise."""

    name: str
    block: int  # weights
    block_bytes: int
    weights: Rounding  # the nearest scheme that rounds to nearest

    @property
    def is_float(self) -> bool:
        return self.block == 1

    @property
    def inputs(self) -> Rounding:
        """Before a product, ggml rounds its input in blocks as long as the matrix's."""
        return self.weights if self.is_float else Rounding("int8", self.block)


TYPES = {  # by their number in a file
    0: GgmlType("F32", 1, 4, Rounding("fp32")),
    1: GgmlType("F16", 1, 2, Rounding("fp16")),
    30: GgmlType("BF16", 1, 2, Rounding("bf16")),
    2: GgmlType("Q4_0", 32, 18, Rounding("int4", 32)),
    3: GgmlType("Q4_1", 32, 20, Rounding("int4", 32, symmetric=False)),
    6: GgmlType("Q5_0", 32, 22, Rounding("int5", 32)),
    7: GgmlType("Q5_1", 32, 24, Rounding("int5", 32, symmetric=False)),
    8: GgmlType("Q8_0", 32, 34, Rounding("int8", 32)),
    10: GgmlType("Q2_K", 256, 84, Rounding("int2", 16, symmetric=False)),
    11: GgmlType("Q3_K", 256, 110, Rounding("int3", 16)),
    12: GgmlType("Q4_K", 256, 144, Rounding("int4", 32, symmetric=False)),
    13: GgmlType("Q5_K", 256, 176, Rounding("int5", 32, symmetric=False)),
    14: GgmlType("Q6_K", 256, 210, Rounding("int6", 16)),
    20: GgmlType("IQ4_NL", 32, 18, Rounding("int4", 32)),
    23: GgmlType("IQ4_XS", 256, 136, Rounding("int4", 32)),
}
