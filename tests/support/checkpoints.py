"""The models that tests run: a real one, and tiny random checkpoints of each family."""

import json
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHARED_DATA = Path(__file__).resolve().parents[3] / "shared" / "data"

TINY = {
    "vocab_size": 384,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 8192,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
MARKERS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
_CORPUS = """The user asks and the assistant answers, while the system keeps watch over the stream.
A ring of blocks holds the latest tokens, and the first few stay behind as attention sinks.
Prices rise and fall through the morning; nothing that leaves the window ever comes back.
Hello world, what is the weather like today? One two three four five six seven eight nine ten."""


def tiny_checkpoint(folder, family="llama", *, shard_size="1GB", **config):
    """Save a float32 model with random weights, a byte-level tokenizer and a ChatML template.

    `family` is a model_type, and `config` overrides keys of config.json.
    """
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    folder = Path(folder)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **TINY | config))
    randomize(model, torch.Generator().manual_seed(0))
    model.save_pretrained(folder, max_shard_size=shard_size)
    _save_tokenizer(folder)
    return folder


def tiny_multimodal(folder, family, text, **config):
    """The same for a model with a vision tower. `text` overrides keys of its text model."""
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText

    config = AutoConfig.for_model(family, text_config=TINY | text, **config)
    model = AutoModelForImageTextToText.from_config(config)
    randomize(model, torch.Generator().manual_seed(0))
    model.save_pretrained(folder)
    _save_tokenizer(Path(folder))
    return folder


def randomize(model, generator):
    """Transformers' own start has unit norms, no biases and flat attention, which hide faults."""
    learned = (
        "layer_scalar",
        "e_score_correction_bias",
        "expert_bias",
    )  # though they are not parameters
    buffers = [(name, each) for name, each in model.named_buffers() if name.endswith(learned)]
    for name, parameter in [*model.named_parameters(), *buffers]:
        if name.endswith("A_log"):  # some of DeltaNet's heads then remember hundreds of tokens
            parameter.data.uniform_(-6, 0, generator=generator)
        elif parameter.ndim == 1:
            parameter.data += 0.2 * parameter.data.clone().normal_(generator=generator)
        else:
            gain = 1.5 if "self_attn" in name else 1.0
            parameter.data.normal_(0, gain * parameter.shape[-1] ** -0.5, generator=generator)


def _save_tokenizer(folder):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=TINY["vocab_size"],
        special_tokens=MARKERS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([_CORPUS], trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "pad_token": MARKERS[0],
        "bos_token": MARKERS[1],
        "eos_token": MARKERS[2],
        "chat_template": CHAT_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def shared_file(name):
    """A file of the reference data beside the checkout; skips the test where there is none."""
    if not (SHARED_DATA / name).exists():
        pytest.skip(f"needs ../shared/data/{name}")
    return SHARED_DATA / name


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("tiny-llama"))
