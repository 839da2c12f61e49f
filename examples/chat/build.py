"""Saves SmolLM2 with a KV cache that it keeps between calls. Needs `pip install transformers`."""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import spotweld

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("output_directory", type=Path, help="where the program and its tokenizer go")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--context", type=int, default=2048, help="maximum tokens in a conversation")
parser.add_argument("--targets", nargs="+", help="by default, every kind of processor")
options = parser.parse_args()


class Cache:
    """The KV cache, which each attention layer updates with the new tokens' keys and values."""

    def __init__(self, decoder, positions, end):
        self.decoder, self.positions, self.end = decoder, positions, end

    def update(self, keys, values, layer, *_, **__):
        stores = (self.decoder.get_buffer(f"{kind}_{layer}") for kind in ("keys", "values"))
        pairs = zip(stores, (keys, values), strict=True)
        return [old.index_copy_(2, self.positions, new)[:, :, : self.end] for old, new in pairs]


class Decoder(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model, config = model, model.config
        shape = 1, config.num_key_value_heads, options.context, config.head_dim
        for layer in range(config.num_hidden_layers):
            for kind in ("keys", "values"):
                self.register_buffer(f"{kind}_{layer}", torch.zeros(shape, dtype=model.dtype))

    def forward(self, ids, end):
        """Returns the logits of the token after `ids`. `end` counts all tokens, including `ids`."""
        positions = torch.arange(ids.shape[0]) + (end - ids.shape[0])
        output = self.model(
            ids[None],
            attention_mask=(torch.arange(end) <= positions[:, None])[None, None],
            position_ids=positions[None],
            past_key_values=Cache(self, positions, end),
            logits_to_keep=1,
        )
        return output.logits[0, 0]


model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16).eval()
varying = torch.export.Dim.DYNAMIC(min=1, max=options.context)
example = torch.ones(32, dtype=torch.int64), 100
exported = spotweld.export(Decoder(model), example, dynamic_shapes=([varying], varying))

options.output_directory.mkdir(parents=True, exist_ok=True)
spotweld.save(
    exported, options.output_directory / "decoder.spotweld", targets=options.targets, progress=True
)
tokenizer = AutoTokenizer.from_pretrained(options.model).backend_tokenizer
tokenizer.save(str(options.output_directory / "tokenizer.json"))
