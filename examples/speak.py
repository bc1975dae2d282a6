"""Speak with a Piper voice, whose vocoder is streamed from its ONNX file: sound starts before the rest is made.

The voice's first half plans the whole sentence, and runs in ONNX Runtime. Most of the work is in the second.
"""

import argparse
import json
import subprocess
import time
import unicodedata
from collections.abc import Iterator
from typing import Any

import audio
import numpy as np
import onnx
import onnxruntime
from huggingface_hub import hf_hub_download

from pulsejax import Model, Stream, from_onnx, pulsify

VOICES, VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
# "This sentence began to play before its end was computed, and nobody wrote a streaming model."
SENTENCE = "ðɪs sˈɛntəns bɪɡˈan tə plˈeɪ bɪfˌɔːɹ ɪts ˈɛnd wɒz kəmpjˈuːtɪd, and nˈəʊbɒdi ɹˈəʊt ɐ stɹˈiːmɪŋ mˈɒdəl."  # noqa: RUF001
PULSE = 8  # latent frames, of 256 samples each


def load() -> tuple[dict[str, Any], onnx.ModelProto, onnx.ModelProto]:
    """The voice's settings, its graph from phonemes to latent frames, and its vocoder."""
    with open(hf_hub_download(VOICES, f"{VOICE}.json"), encoding="utf-8") as file:
        config = json.load(file)
    voice = onnx.load(hf_hub_download(VOICES, VOICE))
    latents = next(node.input[0] for node in voice.graph.node if node.name == "/dec/conv_pre/Conv")
    voice.graph.value_info.append(onnx.helper.make_tensor_value_info(latents, onnx.TensorProto.FLOAT, [1, None, None]))
    cut = onnx.utils.Extractor(voice).extract_model
    return config, cut([x.name for x in voice.graph.input], [latents]), cut([latents], ["output"])


def pronounce(config: dict[str, Any], text: str) -> str:
    command = ["espeak-ng", "-q", "--ipa", "-v", config["espeak"]["voice"], "--stdin"]
    try:
        clauses = subprocess.run(command, input=text, capture_output=True, encoding="utf-8", check=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        raise SystemExit(f"text needs the espeak-ng program ({error}). Install it, or pass --phonemes.") from None
    return ", ".join(filter(None, map(str.strip, clauses.splitlines()))) + "."


def plan(config: dict[str, Any], planner: onnxruntime.InferenceSession, phonemes: str) -> np.ndarray:
    """Latent frames, [1, channels, time]."""
    numbers, settings = config["phoneme_id_map"], config["inference"]
    known = [symbol for symbol in unicodedata.normalize("NFD", phonemes) if symbol in numbers]
    ids = [number for symbol in "_".join(["^", *known, "$"]) for number in numbers[symbol]]
    scales = np.array([settings[name] for name in ("noise_scale", "length_scale", "noise_w")], np.float32)
    return planner.run(None, {"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": scales})[0]


def bind(vocoder: onnx.ModelProto, latents: np.ndarray) -> Model:
    return pulsify(from_onnx(vocoder), PULSE, in_axes=2).bind(latents)


def sounds(stream: Stream, latents: np.ndarray) -> Iterator[np.ndarray]:
    """Samples, as soon as there are any."""
    for start in range(0, latents.shape[2], PULSE):
        if (samples := stream.push(latents[..., start : start + PULSE])).size:
            yield samples.ravel()
    yield stream.close().ravel()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", help="where to write the speech")
    said = parser.add_mutually_exclusive_group()
    said.add_argument("text", nargs="?", help="English text; needs the espeak-ng program (default: one sentence)")
    said.add_argument("--phonemes", default=SENTENCE, help="what to say, in the IPA")
    args = parser.parse_args(argv)
    config, first_half, vocoder = load()
    phonemes, rate = (
        args.phonemes if args.text is None else pronounce(config, args.text),
        config["audio"]["sample_rate"],
    )
    planner, offline = (onnxruntime.InferenceSession(part.SerializeToString()) for part in (first_half, vocoder))
    vocode = lambda latents: offline.run(None, {vocoder.graph.input[0].name: latents})[0].ravel()

    with audio.writing(args.output, rate, 1) as append:
        # Neither way is timed on its first use.
        latents = plan(config, planner, phonemes)
        model = bind(vocoder, latents)
        list(sounds(model.stream(), latents))
        vocode(latents)

        stream, started = model.stream(), time.perf_counter()
        latents = plan(config, planner, phonemes)
        planning, pieces, times = time.perf_counter() - started, [], []
        for samples in sounds(stream, latents):
            times.append(time.perf_counter() - started)
            pieces.append(samples)
            append(samples)
    started = time.perf_counter()
    whole = vocode(latents)
    offline_time = planning + time.perf_counter() - started

    print(f"{args.output}: {len(whole) / rate:.2f} s of speech, streamed in {times[-1]:.2f} s")
    print(f"first sound: streamed {1e3 * times[0]:.0f} ms, offline {1e3 * offline_time:.0f} ms")
    print(f"of each, {1e3 * planning:.0f} ms pass before the vocoder")
    print(f"largest difference from ONNX Runtime: {abs(np.concatenate(pieces) - whole).max():.1e}")


if __name__ == "__main__":
    main()
