"""The command line that every benchmark shares."""

import argparse
import os
import platform
import sys
from collections.abc import Collection

import jax


def parse(parser: argparse.ArgumentParser, names: Collection[str], default: Collection[str] = ()) -> argparse.Namespace:
    """Read the options, and pin the process. `names` are what the user may select from."""
    choices = f"any of {', '.join(names)} (default: {', '.join(default) or 'all'})"
    parser.add_argument("names", nargs="*", metavar="NAME", help=choices)
    parser.add_argument("--cores", type=int, default=1, help="how many CPU cores to pin to (default: 1)")
    parser.add_argument("--quick", action="store_true", help="small and short, to check that it runs; not for figures")
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in names]:
        parser.error(f"there is no {unknown[0]}: choose from {', '.join(names)}")
    args.names = args.names or list(default or names)
    allowed = sorted(os.sched_getaffinity(0))
    if not 1 <= args.cores <= len(allowed):
        parser.error(f"--cores must be from 1 to {len(allowed)}")
    if args.cores < len(allowed):
        # Runtimes size their thread pools when they are imported, so start again, pinned from the first instruction.
        os.sched_setaffinity(0, allowed[-args.cores :])
        os.execv(sys.executable, sys.orig_argv)
    configure()
    print(f"JAX {jax.__version__}, {jax.devices()[0].device_kind}, {platform.machine()}, pinned cores: {args.cores}\n")
    return args


def configure() -> None:
    """Leave a CPU at its defaults. On a GPU, share its memory with the peers, and keep float32 from becoming TF32."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    os.environ.setdefault("PULSEJAX_CACHE", "off")  # so that every start is a first one
    if not on_cpu():
        jax.config.update("jax_default_matmul_precision", "highest")


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def cores() -> int:
    return len(os.sched_getaffinity(0))
