/* Denoise raw mono float32 samples from standard input to standard output.
 *
 *   python examples/export.py build
 *   cc -Ibuild examples/denoise.c build/denoiser.o -lm -o build/denoise
 *   sox in.wav -t f32 -r 16000 -c 1 - | build/denoise | sox -t f32 -r 16000 -c 1 - out.wav
 */
#include <stdio.h>

#include "denoiser.h"

#define BLOCK 256 /* any size will do */

static _Alignas(64) unsigned char stream[DENOISER_SIZE];
static float noisy[BLOCK], clean[DENOISER_OUTPUT_0_ROOM(BLOCK)];

static int fail(const char *message) {
    fprintf(stderr, "denoise: %s\n", message);
    return 1;
}

static int emit(int count) {
    return fwrite(clean, sizeof *clean, count, stdout) != (size_t)count || fflush(stdout);
}

int main(void) {
    const void *inputs[] = {noisy};
    void *outputs[] = {clean};
    int count, flags = 0;
    size_t bytes = sizeof noisy;

    denoiser_reset(stream);
    while (!flags && bytes == sizeof noisy) {
        bytes = fread(noisy, 1, sizeof noisy, stdin);
        flags = denoiser_push(stream, inputs, (int)(bytes / sizeof *noisy), outputs, &count);
        if (emit(count)) return fail("cannot write the output");
    }
    if (ferror(stdin)) return fail("cannot read the input");
    if (!flags) flags = denoiser_close(stream, outputs, &count);
    if (flags) return fail(flags & DENOISER_TOO_SHORT ? "the input is too short" : "the stream has failed");
    if (emit(count)) return fail("cannot write the output");
    return bytes % sizeof *noisy ? fail("the input ends inside a sample") : 0;
}
