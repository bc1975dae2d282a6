import json
from functools import partial

import generate
import jax
import numpy as np
import pytest
import smollm
from checkpoint import CheckpointError
from checkpoints import attention_shapes, random_weights, run_within_memory_bound, save
from checks import assert_streams
from tokenizers import Tokenizer, models, pre_tokenizers

from pulsejax import PulsifyError

TINY = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rope_parameters": {"rope_type": "default", "rope_theta": 50.0},
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "max_position_embeddings": 40,
    "eos_token_id": None,
}
LETTERS = "abcdefghijklmnopqrstuvwxyz"
TEMPLATE = "{{ bos_token }} {{ messages[0].content }}{% if add_generation_prompt %} z{% endif %}"
PROMPT = "Explain how a rainbow forms."


def tiny_weights():
    shapes = {"model.embed_tokens.weight": (26, 16), "lm_head.weight": (26, 16), "model.norm.weight": (16,)}
    for layer in ["model.layers.0", "model.layers.1"]:
        shapes |= attention_shapes(layer, 16, 8)
        shapes |= {f"{layer}.mlp.{name}_proj.weight": (24, 16) for name in ["gate", "up"]}
        shapes |= {f"{layer}.mlp.down_proj.weight": (16, 24)}
        shapes |= {f"{layer}.{name}_layernorm.weight": (16,) for name in ["input", "post_attention"]}
    return random_weights(shapes)


@pytest.fixture
def folder(tmp_path):
    tokenizer = Tokenizer(models.WordLevel({letter: k for k, letter in enumerate(LETTERS)}, "a"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"bos_token": "b", "chat_template": TEMPLATE}))
    return save(tmp_path, TINY, tiny_weights())


def is_greedy(prompt, answer):
    logits = jax.jit(partial(smollm.forward, TINY))(tiny_weights(), np.array(prompt + answer))
    return logits.argmax(-1)[len(prompt) - 1 : -1].tolist() == answer


def test_logits_stream(folder):
    tokens = np.random.default_rng(0).integers(26, size=23)
    model = assert_streams(
        partial(smollm.forward, *smollm.load(folder)), tokens, pulse=1, max_length=23, lengths=[1, 23]
    )
    assert (model.delay, model.min_length, model.max_length) == (0, 1, 23)


def test_generation_after_a_long_prompt_is_greedy_and_stops(folder):
    model, prompt = generate.bind_greedy(*smollm.load(folder), max_length=32), list(range(19))
    answer = list(generate.generate(model, prompt, 12))
    assert len(answer) == 12 and len(set(answer)) > 2
    assert is_greedy(prompt, answer)
    assert list(generate.generate(model, prompt, 12, stop=answer[5])) == answer[: answer.index(answer[5])]
    with pytest.raises(PulsifyError, match="max_length=32"):
        list(generate.generate(model, prompt, 15))


def test_script_prints_the_answer_to_the_templated_prompt(folder, capsys):
    generate.main(["c d", "--model", str(folder), "--tokens", "9"])
    answer = [LETTERS.index(letter) for letter in capsys.readouterr().out.split()]
    assert len(answer) == 9
    assert is_greedy([1, 2, 3, 25], answer)


def test_chat_template_from_its_own_file(folder):
    (folder / "tokenizer_config.json").write_text("{}")
    with pytest.raises(CheckpointError, match="no chat template"):
        generate.tokenise_chat(folder, "c d")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    assert generate.tokenise_chat(folder, "c d")[1] == [2, 3, 25]
    (folder / "tokenizer.json").unlink()
    with pytest.raises(CheckpointError, match=r"cannot read .*tokenizer\.json"):
        generate.tokenise_chat(folder, "c d")


@pytest.mark.parametrize(
    ("settings", "count", "message"),
    [
        ({}, "0", "at least 1"),
        ({}, "37", "exceed the context of 40"),
        ({"model_type": "mimi"}, "1", "not 'llama'"),
        ({"attention_bias": True}, "1", "attention_bias=True"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "1", "rope_type='yarn'"),
        ({"num_hidden_layers": 3}, "1", "does not fit this model: it lacks"),
        ({"num_key_value_heads": 4}, "1", "does not fit this model"),
    ],
)
def test_script_refuses_bad_input(folder, settings, count, message):
    save(folder, TINY | settings, tiny_weights())
    with pytest.raises(SystemExit, match=message):
        generate.main(["c d", "--model", str(folder), "--tokens", count])


@pytest.fixture(scope="module")
def reference():
    """The prompt's tokens, 64 greedy tokens, and their text, all from transformers."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm.PRETRAINED)
    model = transformers.AutoModelForCausalLM.from_pretrained(smollm.PRETRAINED, dtype=torch.float32)
    chat = [{"role": "user", "content": PROMPT}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    prompt = inputs["input_ids"][0].tolist()
    answer = model.generate(**inputs, max_new_tokens=64, do_sample=False)[0, len(prompt) :].tolist()
    assert len(answer) == 64
    return prompt, answer, tokenizer.decode(answer)


@pytest.mark.pretrained
def test_pretrained_gives_the_greedy_tokens_of_transformers(reference):
    prompt, answer, _ = reference
    assert generate.tokenise_chat(smollm.PRETRAINED, PROMPT)[1] == prompt
    model = generate.bind_greedy(*smollm.load(), max_length=len(prompt) + 64)
    assert list(generate.generate(model, prompt, 64)) == answer


@pytest.mark.pretrained
def test_pretrained_script_prints_their_text_in_bounded_memory(reference):
    assert run_within_memory_bound("generate", [PROMPT, "--tokens", "64"], smollm.load()[1]) == reference[2] + "\n"
