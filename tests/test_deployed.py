"""The exported denoiser where it ships: in a C program, on Arm, and in a browser. A missing tool skips its test."""

import platform
import shutil
import subprocess
import threading
from pathlib import Path

import browser
import denoise
import export
import jax
import numpy as np
import pytest
import soundfile
import synthetic

PROGRAM = Path(export.__file__).with_name("denoise.c")


def tool(name):
    return shutil.which(name) or pytest.skip(f"needs {name}")


def noisy(length, rate):
    x = (synthetic.voice(length, rate) + synthetic.noise((length,), 0.05)).astype("f")
    return x, jax.jit(denoise.denoise, static_argnums=1)(x, rate // 100)


@pytest.mark.parametrize("target", [None, "aarch64-linux-gnu"])
def test_a_c_program_denoises_its_input(target, tmp_path):
    is_emulated = target is not None and platform.machine() != "aarch64"
    compiler, emulator = (tool(f"{target}-gcc"), [tool("qemu-aarch64")]) if is_emulated else (tool("cc"), [])
    export.main([str(tmp_path), "--rate", "8000", *(["--target", target] if target else [])])
    flags = ["-Wall", "-Wextra", "-Werror", "-pedantic", f"-I{tmp_path}", *(["-static"] if is_emulated else [])]
    subprocess.run([compiler, *flags, PROGRAM, tmp_path / "denoiser.o", "-lm", "-o", tmp_path / "run"], check=True)
    x, expected = noisy(9_001, 8_000)
    run = lambda data: subprocess.run([*emulator, tmp_path / "run"], input=data, capture_output=True, timeout=60)
    done = run(x.tobytes())
    assert (done.returncode, done.stderr) == (0, b"")
    np.testing.assert_allclose(np.frombuffer(done.stdout, "f"), expected, atol=2e-5)
    assert b"too short" in run(b"").stderr and b"inside a sample" in run(x.tobytes()[:-1]).stderr
    assert len(PROGRAM.read_text().splitlines()) < 60


def test_the_page_denoises_a_file_and_the_microphone(tmp_path):
    chromium, playwright = tool("chromium"), pytest.importorskip("playwright.sync_api")
    x, expected = noisy(100_001, browser.RATE)
    soundfile.write(recording := tmp_path / "<b>call.wav", x, browser.RATE, "FLOAT")
    (tmp_path / "notes.wav").write_text("no sound")
    fake_microphone = ["--use-fake-ui-for-media-stream", "--use-fake-device-for-media-stream"]
    with browser.serving(0) as server, playwright.sync_playwright() as driver:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        page = driver.chromium.launch(executable_path=chromium, args=fake_microphone).new_page()
        page.goto(f"http://127.0.0.1:{server.server_port}/")
        page.get_by_text("Channels are mixed").wait_for()
        page.set_input_files("#file", tmp_path / "notes.wav")
        page.get_by_text("Cannot denoise notes.wav").wait_for()
        page.set_input_files("#file", recording)
        page.get_by_text("Denoised 2.1 s of <b>call.wav").wait_for()
        with page.expect_download() as download:
            page.click("#download")
        found, rate = soundfile.read(download.value.path(), dtype="float32")
        page.click("#microphone")
        page.wait_for_function("document.getElementById('clean-level').value > -60")
        page.screenshot(path=tmp_path / "page.png", full_page=True)
        page.click("#microphone")
        page.get_by_role("button", name="Start").wait_for()
        server.shutdown()
    assert rate == browser.RATE
    np.testing.assert_allclose(found, expected, atol=2e-5)
