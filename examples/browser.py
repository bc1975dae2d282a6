"""Serve a page that runs the noise suppressor as WebAssembly in an AudioWorklet, on a file or the microphone."""

import argparse
import contextlib
import functools
import http.server
import json
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import denoise

RATE = 48_000


@contextlib.contextmanager
def serving(port: int) -> Iterator[http.server.HTTPServer]:
    """A server for this machine alone, which has yet to be started."""
    with tempfile.TemporaryDirectory() as folder:
        handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
        with http.server.ThreadingHTTPServer(("127.0.0.1", port), handler) as server:
            model = denoise.bind(RATE, channels=1)
            model.export_library(folder, "denoiser", "wasm32")
            shutil.copytree(Path(__file__).with_name("page"), folder, dirs_exist_ok=True)
            rates = {"rate": RATE, "pulse": model.out_pulse, "delay": model.delay}
            Path(folder, "denoiser.json").write_text(json.dumps(rates))
            yield server


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8000)
    port = parser.parse_args(argv).port
    try:
        with contextlib.suppress(KeyboardInterrupt), serving(port) as server:
            print(f"Open http://127.0.0.1:{server.server_port}/ and press Ctrl-C here to stop.", flush=True)
            server.serve_forever()
    except (OSError, OverflowError) as error:
        raise SystemExit(f"cannot serve on port {port}: {error}. Choose another with --port.") from None


if __name__ == "__main__":
    main()
