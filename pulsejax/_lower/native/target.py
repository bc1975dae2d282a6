"""The machine that code is generated for."""

import functools
import re
from typing import NamedTuple

from pulsejax._errors import PulsifyError

# A processor's name in a target, and LLVM's for it, its model and its features.
_PROCESSORS = {
    "x86_64": ("x86_64", "x86-64-v2", ""),
    "x86_64_v3": ("x86_64", "x86-64-v3", "+avx,+f16c"),
    "x86_64_v4": ("x86_64", "x86-64-v4", "+avx,+f16c,+avx512f"),
    "aarch64": ("aarch64", "generic", "+neon"),
    "arm64": ("aarch64", "generic", "+neon"),
}
# The first of these words that a target has decides.
_SYSTEMS = {
    "android": "linux-android",
    "linux": "linux-gnu",
    "macos|macosx|darwin": "apple-macosx11.0.0",
    "mingw32|windows-gnu": "pc-windows-gnu",
    "windows": "pc-windows-msvc",
}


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
    def is_wasm(self) -> bool:
        return self.triple.startswith("wasm32")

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


def named(name: object) -> Target:
    """For a triple such as "aarch64-linux-gnu", or just its processor and system."""
    processor, _, rest = name.partition("-") if isinstance(name, str) else ("", "", "")
    if processor == "wasm32" and re.fullmatch(r"(unknown-)?(unknown|wasi(p1)?|emscripten)?", rest):
        return Target("wasm32-unknown-unknown", "generic", "+simd128,+bulk-memory,+nontrapping-fptoint")
    for words, system in _SYSTEMS.items():
        if processor in _PROCESSORS and re.fullmatch(rf"([a-z0-9]+-){{0,2}}({words})[0-9.]*(-gnu|-musl|-msvc)?", rest):
            own, model, features = _PROCESSORS[processor]
            return Target(f"{own}-{system}", model, features)
    raise PulsifyError(
        f"pulsejax has no target {name!r:.60}.",
        advice=f'Give "wasm32", or one of {", ".join(_PROCESSORS)} and then -linux, -macos, -windows or -android.',
    )


@functools.cache
def _has(features: str, name: str) -> bool:
    return f"+{name}" in features.split(",")
