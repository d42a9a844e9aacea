"""What a kernel's parameter is. These are for the reader: to Triton each is a `tl.tensor`.

Triton evaluates a parameter's annotation as kernel code, where `Pointer | None` does not compile.
"""

from typing import TypeAlias

import triton.language as tl

Pointer: TypeAlias = tl.tensor  # To an array in device memory.
OptionalPointer: TypeAlias = tl.tensor  # Or None, which compiles a variant without its code.
Scalar: TypeAlias = tl.tensor  # One number for the whole program.
Tile: TypeAlias = tl.tensor  # A block of numbers, spread over the program's threads.
Mask: TypeAlias = tl.tensor  # A tile of booleans.
Unrolled: TypeAlias = tl.tuple  # One entry for each pass of a `tl.static_range`.
