"""Answer a prompt with SmolLM2. The key-value cache is derived from the offline forward pass."""

import argparse
from collections.abc import Iterator, Sequence

import checkpoint
import jax
import numpy as np
import smollm
from checkpoint import CheckpointError, Config, Source, Weights
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from pulsejax import Model, pulsify


def bind_greedy(config: Config, weights: Weights, max_length: int) -> Model:
    """A model from each token to its most likely successor."""

    @pulsify(pulse=1, in_axes=(None, 0), max_length=max_length)
    def successors(weights: Weights, tokens: jax.Array) -> jax.Array:
        return smollm.forward(config, weights, tokens).argmax(-1)

    return successors.bind(weights, np.zeros(1, np.int32))


def generate(model: Model, prompt: Sequence[int], count: int, stop: int | None = None) -> Iterator[int]:
    """Up to `count` tokens that follow `prompt`, ending before `stop`."""
    stream, tokens = model.stream(), np.array(prompt, np.int32)
    for _ in range(count):
        tokens = stream.push(tokens)[-1:]  # the first push is the whole prompt, which the stream takes in wide steps
        if tokens[0] == stop:
            return
        yield int(tokens[0])


def tokenise_chat(source: Source, prompt: str) -> tuple[Tokenizer, list[int]]:
    """The model's tokenizer, and the tokens of a conversation in which the user has just said `prompt`."""
    folder = checkpoint.locate(source, ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"])
    settings = checkpoint.read_json(folder / "tokenizer_config.json")
    separate = folder / "chat_template.jinja"  # where transformers 5 saves it
    template = separate.read_text("utf-8") if separate.exists() else settings.get("chat_template")
    if template is None:
        raise CheckpointError(f"{source} has no chat template: use an instruction-tuned model.")
    try:
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    except Exception as error:  # tokenizers raises nothing more specific
        raise CheckpointError(f"cannot read {folder / 'tokenizer.json'}: {checkpoint.first_line(error)}") from error
    chat = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True).from_string(template)
    text = chat.render(settings, messages=[{"role": "user", "content": prompt}], add_generation_prompt=True)
    return tokenizer, tokenizer.encode(text, add_special_tokens=False).ids


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=256, help="the longest answer (default: %(default)s)")
    parser.add_argument("--model", default=smollm.PRETRAINED, help="hub name or folder (default: %(default)s)")
    args = parser.parse_args(argv)
    if args.tokens < 1:
        raise SystemExit(f"--tokens must be at least 1, not {args.tokens}.")
    try:
        config, weights = smollm.load(args.model)
        tokenizer, prompt = tokenise_chat(args.model, args.prompt)
    except CheckpointError as error:
        raise SystemExit(str(error)) from None
    length, context = len(prompt) + args.tokens, config["max_position_embeddings"]
    if length > context:
        raise SystemExit(f"{len(prompt)} tokens of prompt and --tokens {args.tokens} exceed the context of {context}.")
    text = DecodeStream(skip_special_tokens=True)  # holds back a token that ends in the middle of a character
    for token in generate(bind_greedy(config, weights, length), prompt, args.tokens, config["eos_token_id"]):
        print(text.step(tokenizer, token) or "", end="", flush=True)
    print()


if __name__ == "__main__":
    main()
