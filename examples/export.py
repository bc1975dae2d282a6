"""Export the noise suppressor of denoise.py for one channel: as a C library, or as one ONNX file."""

import argparse

import denoise

import pulsejax


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", help="a folder for denoiser.h and denoiser.o, or a file that ends in .onnx")
    parser.add_argument("--rate", type=int, default=16_000, help="samples per second (default: %(default)s)")
    parser.add_argument("--target", help="such as aarch64-linux or wasm32 (default: this machine)")
    args = parser.parse_args(argv)
    if not 1_000 <= args.rate <= 192_000:
        parser.error("the rate must be from 1000 to 192000")
    try:
        if args.output.endswith(".onnx"):
            denoise.bind(args.rate, channels=1).export_onnx(args.output)
        else:
            denoise.bind(args.rate, channels=1).export_library(args.output, "denoiser", args.target)
    except pulsejax.PulsifyError as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
