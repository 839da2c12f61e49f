"""The chat example's start, and its rate of tokens beside generate() and llama.cpp.

It needs the packages gguf and llama-cpp-python. All read the same weights, in 16 bits.
"""

import logging
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gguf
import llama_cpp
import numpy
import torch
from transformers import AutoModelForCausalLM

import spotweld
from benchmarks.timing import time_interleaved

EXAMPLE = Path(__file__).parents[1] / "examples" / "chat"
PROMPT, NEW_TOKENS, STARTS = list(range(1000, 1064)), 48, 5
# Maps each GGUF setting that llama.cpp needs to its attribute in a transformers config.
SETTINGS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "block_count": "num_hidden_layers",
    "head_count": "num_attention_heads",
    "head_count_kv": "num_key_value_heads",
    "layer_norm_rms_eps": "rms_norm_eps",
    "vocab_size": "vocab_size",
}


def add_options(parser):
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")


def time_first_token(directory):
    start, command = time.perf_counter(), [sys.executable, EXAMPLE / "chat.py", directory]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as chat:
        chat.stdin.write(b"What is a compiler?\n")
        chat.stdin.flush()
        assert chat.stdout.read(1), "the chat gave no answer"
        seconds = time.perf_counter() - start
        chat.kill()
    return seconds


def make_greedy_generator(compute_logits):
    """Returns a greedy `generate(count)`, built on the decoder `compute_logits(tokens, end)`."""

    def generate(count):
        tokens = [compute_logits(PROMPT, len(PROMPT)).argmax()]
        while len(tokens) < count:
            tokens.append(compute_logits(tokens[-1:], len(PROMPT) + len(tokens)).argmax())
        return tokens

    return generate


def make_transformers_generator(model, forward):
    def generate(count):
        model.forward, prompt = forward, torch.tensor([PROMPT])
        lengths = {"min_new_tokens": count, "max_new_tokens": count}
        tokens = model.generate(prompt, attention_mask=prompt > 0, do_sample=False, **lengths)
        return tokens[0, len(PROMPT) :].tolist()

    return generate


def write_gguf(model, path):
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    for gguf_name, config_name in SETTINGS.items():
        getattr(writer, f"add_{gguf_name}")(getattr(config, config_name))
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if "q_proj" in name or "k_proj" in name:
            # Its rotary embedding pairs neighbours, where transformers' pairs the halves of a head.
            weight = (
                weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            )
        stored = weight.half() if weight.ndim == 2 else weight.float()
        writer.add_tensor(names.get_name(name, [".weight"]), stored.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def load_llama_cpp_decoder(model, path):
    write_gguf(model, path)
    logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
    llama_cpp.llama_backend_init()
    loaded = llama_cpp.llama_model_load_from_file(
        path.encode(), llama_cpp.llama_model_default_params()
    )
    options = llama_cpp.llama_context_default_params()
    options.n_threads = options.n_threads_batch = torch.get_num_threads()
    context = llama_cpp.llama_init_from_model(loaded, options)

    def compute_logits(tokens, end):
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(context), 0, end - len(tokens), -1)
        array = numpy.ctypeslib.as_ctypes(numpy.array(tokens, numpy.int32))
        status = llama_cpp.llama_decode(context, llama_cpp.llama_batch_get_one(array, len(tokens)))
        assert status == 0, f"llama_decode returned status {status}"
        logits = llama_cpp.llama_get_logits_ith(context, -1)
        return numpy.ctypeslib.as_array(logits, [model.config.vocab_size])

    return compute_logits


def compare(model, directory):
    saved = spotweld.load(f"{directory}/decoder.spotweld")
    decoders = {
        "llama.cpp": load_llama_cpp_decoder(model, f"{directory}/model.gguf"),
        "saved": lambda tokens, end: saved(numpy.array(tokens), end),
    }
    expected = model(torch.tensor([PROMPT])).logits[0, -1].float().numpy()
    for name, decoder in decoders.items():
        error = numpy.linalg.norm(decoder(PROMPT, len(PROMPT)) - expected) / numpy.linalg.norm(
            expected
        )
        assert error < 0.1, f"the logits of {name} differ from eager's by {error:.3g}"
    generators = {
        "eager": make_transformers_generator(model, model.forward),
        "compiled": make_transformers_generator(
            model, torch.compile(model.forward, backend="spotweld")
        ),
    } | {name: make_greedy_generator(decoder) for name, decoder in decoders.items()}
    longer, shorter = (
        time_interleaved([*generators.values()], [count]) for count in (1 + NEW_TOKENS, 1)
    )
    for name, total_seconds, prompt_seconds in zip(generators, longer, shorter, strict=True):
        rates = len(PROMPT) / prompt_seconds, NEW_TOKENS / (total_seconds - prompt_seconds)
        print(f"{name:10}" + "reads {:5.0f} and generates {:4.0f} tokens a second".format(*rates))


@torch.no_grad()
def run(options):
    with tempfile.TemporaryDirectory() as directory:
        build = [sys.executable, EXAMPLE / "build.py", directory, "--model", options.model]
        subprocess.run(build, check=True)
        start = statistics.median(time_first_token(directory) for _ in range(STARTS))
        print(f"The first token comes {start:.2f} s after Python starts.")
        compare(
            AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16), directory
        )
