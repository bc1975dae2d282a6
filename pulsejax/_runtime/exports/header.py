"""An exported library's C header."""

import math
from collections.abc import Iterator

from pulsejax._ir.steps import Flag
from pulsejax._runtime.exports.layout import Array, Layout
from pulsejax._version import __version__

_TYPES = {"bool": "uint8_t", "float32": "float", "float64": "double", "complex64": "float", "complex128": "double"}
_TYPES |= {"float16": "uint16_t", "bfloat16": "uint16_t"}

_TEXT = """/* A stream, exported by pulsejax {version} for {triple}.
 *
 * Arrays are row-major with time first. No call allocates, locks or calls the system. Each stream belongs to one
 * thread at a time. Calls return 0, or some of the flags below. The frames given so far are exact, unless the
 * stream ends TOO_SHORT.
 */
#ifndef {NAME}_PULSEJAX_H
#define {NAME}_PULSEJAX_H

#include <stddef.h>
#include <stdint.h>

{macros}

#ifdef __cplusplus
extern "C" {{
#endif

/* The bytes of one stream, {NAME}_SIZE. The memory is the caller's, aligned to 64. It holds no pointers. */
size_t {name}_size(void);

/* Start a stream, with the default controls. Call it before any other function. */
void {name}_reset(void *stream);

/* Take any number of frames of input 0, and as many of the others as their pulses ask. Each output k gets counts[k]
 * frames, and needs room for {NAME}_OUTPUT_k_ROOM(frames). Outputs must not overlap the inputs. */
int {name}_push(void *stream, const void *const *inputs, int frames, void *const *outputs, int *counts);

/* End the stream and give the remaining frames. Each output needs room for {NAME}_OUTPUT_k_ROOM(0). */
int {name}_close(void *stream, void *const *outputs, int *counts);
{setters}
#ifdef __cplusplus
}}
#endif
#endif
"""


def header(name: str, triple: str, layout: Layout, min_length: int, max_length: int | None) -> str:
    lines = [
        f"#define @SIZE {layout.size}",
        f"#define @INPUTS {len(layout.inputs)}",
        f"#define @OUTPUTS {len(layout.outputs)}",
        f"#define @PULSE {layout.inputs[0].pulse}",
        f"#define @MIN_LENGTH {min_length}",
        f"#define @MAX_LENGTH {max_length or 0} /* 0 is no limit */",
        f"#define @MAX_PUSH {layout.most_frames}",
        "",
        *(f"#define @{flag.name} {flag.value}" for flag in Flag if flag is not Flag.BAD_LEAD),
    ]
    for k, x in enumerate(layout.inputs):
        lines += [*_described(f"INPUT_{k}", x), f"#define @INPUT_{k}_PULSE {x.pulse}"]
    for k, y in enumerate(layout.outputs):
        pushed = f"((size_t)(frames) + @PULSE - 1) / @PULSE * {y.pulse}"
        lines += [
            *_described(f"OUTPUT_{k}", y),
            f"#define @OUTPUT_{k}_PULSE {y.pulse}" + ("" if y.pulse else " /* it comes once, from close */"),
            f"#define @OUTPUT_{k}_DELAY {y.delay}",
            f"#define @OUTPUT_{k}_ROOM(frames) ({pushed} + {max(y.at_close, 1)})",
        ]
    setters = ""
    for control, x in layout.controls.items():
        lines += _described(f"CONTROL_{control}", x)
        setters += f"\n/* From the next step on. */\nint {name}_set_{control}(void *stream, const {_type(x)} *value);\n"
    macros = "\n".join(lines).replace("@", f"{name.upper()}_")
    return _TEXT.format(
        version=__version__, triple=triple, name=name, NAME=name.upper(), macros=macros, setters=setters
    )


def _type(x: Array) -> str:
    return _TYPES.get(x.frame.dtype.name, f"{x.frame.dtype.name}_t")


def _described(what: str, x: Array) -> Iterator[str]:
    """A complex number is two elements."""
    shape = [*x.frame.shape, *([2] if x.frame.dtype.kind == "c" else [])]
    yield ""
    yield f"#define @{what}_TYPE {_type(x)} /* {x.frame.dtype.name} */"
    yield f"#define @{what}_SHAPE {{{', '.join(map(str, shape or [1]))}}}" + (" /* of a frame */" if x.pulse else "")
    yield f"#define @{what}_ELEMENTS {math.prod(shape)}"
