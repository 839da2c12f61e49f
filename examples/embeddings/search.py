"""Ranks sentences by similarity to a query. Needs `pip install tokenizers`, and no PyTorch."""

import argparse
from pathlib import Path

import numpy
from tokenizers import Tokenizer

import spotweld

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("directory", type=Path, help="the output directory of build.py")
parser.add_argument("query")
parser.add_argument("sentences", nargs="+")
options = parser.parse_args()

encoder = spotweld.load(options.directory / "encoder.spotweld")
tokenizer = Tokenizer.from_file(str(options.directory / "tokenizer.json"))


def compute_embeddings(sentences):
    batch = tokenizer.encode_batch(sentences)
    ids = numpy.array([encoding.ids for encoding in batch])
    return encoder(ids, attention_mask=numpy.array([encoding.attention_mask for encoding in batch]))


similarity = compute_embeddings(options.sentences) @ compute_embeddings([options.query])[0]
for index in numpy.argsort(-similarity):
    print(f"{similarity[index]:.3f} {options.sentences[index]}")
