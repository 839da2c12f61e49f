"""Text generation with a Hugging Face decoder or encoder-decoder, which never pauses to compile
once it has started. Needs `pip install transformers`."""

import argparse
import functools
import itertools
import time

import torch
import transformers

PROMPTS = [
    ["A compiler is a program that"],
    ["The sea", "Once upon a time, in a village by the river, there lived"],
    ["Steel is made from"],
    ["Two and two make", "Red and blue make", "Salt and water make"],
    ["Summarize: the rain fell for nine days, the river rose, and the old bridge was swept away."],
    ["Hello there"],
    ["The moon", "The capital of France is", "A weld", "My favourite thing about winter is the"],
    ["Translate English to German: the house is small."],
    ["In the morning", "In the evening"],
    ["To bake bread, first mix the flour, the water and the yeast. " * 5],
]


def compile_for_generation(model):
    """Compiles the step that makes each further token, as one graph for every batch and length.
    Dynamo would trace a graph for each input signature, so all else stays eager."""
    eager = model.forward
    compiled = torch.compile(eager, backend="spotweld")
    is_warm = False

    @functools.wraps(eager)
    def forward(**inputs):
        caches = [value for value in inputs.values() if isinstance(value, transformers.Cache)]
        cached_length = caches[0].get_seq_length() if caches else 0
        if cached_length < 2:
            return eager(**inputs)
        # generate() drops a mask that hides nothing, which would be another signature.
        if inputs.get("attention_mask") is None:
            encoded = inputs.get("encoder_outputs")
            shape = (
                encoded[0].shape[:2] if encoded else (len(inputs["input_ids"]), cached_length + 1)
            )
            inputs["attention_mask"] = torch.ones(shape, dtype=torch.long)
        if not is_warm:
            mark_batch_and_length(inputs, caches[0])
        return compiled(**inputs)

    # generate() calls forward() itself, so torch.compile(model).generate() would compile nothing.
    model.forward = forward
    # This setting lets a symbol stand for 1 too. Even so, torch 2.11 compiles again for that batch.
    with torch.fx.experimental._config.patch(backed_size_oblivious=True):
        for batch in (2, 1):
            tokens = torch.full((batch, 8), 5)
            mask = torch.ones_like(tokens)
            model.generate(tokens, attention_mask=mask, min_new_tokens=4, max_new_tokens=4)
    is_warm = True


def mark_batch_and_length(inputs, cache):
    """Marks the batch and length dimensions of `inputs` and `cache` as dynamic.
    With dynamic=True every size and float would be a symbol, and tracing take far longer."""
    encoded = inputs.get("encoder_outputs", {})
    for value in [*inputs.values(), *encoded.values(), *itertools.chain(*cache)]:
        if isinstance(value, torch.Tensor) and value.dim() > 1:
            # Sizes of 1 stay fixed, as the step's own length must.
            for dimension in (0, 2 if value.dim() == 4 else 1):
                if value.size(dimension) > 1:
                    torch._dynamo.maybe_mark_dynamic(value, dimension)


def load(name):
    is_paired = transformers.AutoConfig.from_pretrained(name).is_encoder_decoder
    kind = transformers.AutoModelForSeq2SeqLM if is_paired else transformers.AutoModelForCausalLM
    model = kind.from_pretrained(name, dtype=torch.float32).eval()
    side = "right" if is_paired else "left"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side=side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model.generation_config.update(pad_token_id=tokenizer.pad_token_id, do_sample=False)
    return model, tokenizer


def time_call(function, *args, **kwargs):
    start = time.perf_counter()
    return function(*args, **kwargs), time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="distilbert/distilgpt2", help="a name on the hub, or a directory"
    )
    parser.add_argument("--tokens", type=int, default=32)
    options = parser.parse_args()
    model, tokenizer = load(options.model)
    batches = [tokenizer(prompts, return_tensors="pt", padding=True) for prompts in PROMPTS]
    generate = functools.partial(time_call, model.generate, max_new_tokens=options.tokens)
    expected = [generate(**batch) for batch in batches]
    print(f"Compiling: {time_call(compile_for_generation, model)[1]:.1f} s")
    with torch.compiler.set_stance("fail_on_recompile"):
        for batch, (expected_tokens, eager_seconds) in zip(batches, expected, strict=True):
            tokens, seconds = generate(**batch)
            assert tokens.equal(expected_tokens), "the tokens differ from eager's"
            text = tokenizer.decode(tokens[0], skip_special_tokens=True)
            print(f"{seconds:.2f} s, eager {eager_seconds:.2f} s: {text[:70]!r}")


if __name__ == "__main__":
    main()
