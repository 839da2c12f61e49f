"""Answers each line of standard input. Needs `pip install tokenizers`, and no PyTorch."""

import argparse
import sys
from pathlib import Path

import numpy
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import spotweld

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("directory", type=Path, help="the output directory of build.py")
parser.add_argument("--tokens", type=int, default=200, help="maximum tokens in one answer")
options = parser.parse_args()

decoder = spotweld.load(options.directory / "decoder.spotweld")
tokenizer = Tokenizer.from_file(str(options.directory / "tokenizer.json"))
context = decoder.buffers["keys_0"].shape[2]
START, STOP = map(tokenizer.token_to_id, ("<|im_start|>", "<|im_end|>"))
# Encode user input as plain text, even if it contains one of those special tokens.
tokenizer.encode_special_tokens = True


def encode_turn(role, text):
    newline = tokenizer.encode("\n").ids
    opening = [START, *tokenizer.encode(f"{role}\n{text}").ids]
    return [*opening, STOP, *newline] if role != "assistant" else opening


# The decoder has read `length` tokens, and has yet to read those that are `unread`.
length, unread = 0, encode_turn("system", "You are a helpful assistant.")
for line in sys.stdin:
    unread += encode_turn("user", line.strip()) + encode_turn("assistant", "")
    stream = DecodeStream(skip_special_tokens=True)
    for _ in range(options.tokens):
        length += len(unread)
        if length > context:
            sys.exit(f"\nThe conversation is longer than the {context} tokens that were built for.")
        unread = [int(decoder(numpy.array(unread), length).argmax())]
        if unread == [STOP]:
            break
        print(stream.step(tokenizer, unread[0]) or "", end="", flush=True)
    unread += [STOP] * (unread != [STOP]) + tokenizer.encode("\n").ids
    print()
