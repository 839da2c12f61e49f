"""Saves a sentence encoder for any batch and length. Needs `pip install transformers`."""

import argparse
from pathlib import Path

import torch
from transformers import AutoModel, AutoTokenizer

import spotweld

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("output_directory", type=Path, help="where the program and its tokenizer go")
parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
parser.add_argument("--targets", nargs="+", help="by default, every kind of processor")
options = parser.parse_args()


class Encoder(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, attention_mask):
        """Returns the mean of each sentence's tokens, scaled to length 1."""
        tokens = self.model(ids, attention_mask=attention_mask).last_hidden_state
        return torch.nn.functional.normalize((tokens * attention_mask[..., None]).sum(1))


model = AutoModel.from_pretrained(options.model).eval()
max_length = model.config.max_position_embeddings
sizes = torch.export.Dim("batch"), torch.export.Dim("length", max=max_length)
example = tuple(torch.ones(4, 32, dtype=torch.int64) for _ in range(2))
exported = spotweld.export(Encoder(model), example, dynamic_shapes=(sizes, sizes))

options.output_directory.mkdir(parents=True, exist_ok=True)
spotweld.save(
    exported, options.output_directory / "encoder.spotweld", targets=options.targets, progress=True
)
tokenizer = AutoTokenizer.from_pretrained(options.model).backend_tokenizer
tokenizer.enable_padding()
tokenizer.enable_truncation(max_length)
tokenizer.save(str(options.output_directory / "tokenizer.json"))
