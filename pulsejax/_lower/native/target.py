"""The machine that code is generated for."""

import functools
from typing import NamedTuple


class Target(NamedTuple):
    """In LLVM's names. `features` is a list such as "+avx2,+fma"."""

    triple: str
    cpu: str = ""
    features: str = ""

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def vector_bytes(self) -> int:
        if _has(self.features, "avx512f"):
            return 64
        return 32 if _has(self.features, "avx") else 16

    @property
    def registers(self) -> int:
        return 32 if self.is_arm or _has(self.features, "avx512f") else 16

    @property
    def widens_float16(self) -> bool:
        return self.is_arm or _has(self.features, "f16c")


@functools.cache
def _has(features: str, name: str) -> bool:
    return f"+{name}" in features.split(",")
