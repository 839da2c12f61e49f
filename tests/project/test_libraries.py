"""The lines that docs/libraries.md gives for other libraries work with the real ones."""

import copy
import importlib
import runpy
from pathlib import Path

import pytest
import torch
import transformers
from agreement import record_graphs

SIZES = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}


def decoder():
    config = transformers.LlamaConfig(**SIZES, num_attention_heads=2, use_cache=False)
    return transformers.LlamaForCausalLM(config)


def with_lora():
    peft = importlib.import_module("peft")
    return peft.get_peft_model(decoder(), peft.LoraConfig(target_modules=["q_proj", "v_proj"]))


def run_trainer(model, output_directory):
    tokens = torch.randint(50, (8, 12), generator=torch.Generator().manual_seed(0))
    settings = {"use_cpu": True, "save_strategy": "no", "report_to": [], "disable_tqdm": True}
    arguments = transformers.TrainingArguments(
        output_directory,
        max_steps=3,
        per_device_train_batch_size=4,
        optim="sgd",
        learning_rate=1,
        **settings,
    )
    samples = [{"input_ids": row, "labels": row, "unused": 0} for row in tokens]
    transformers.Trainer(model, arguments, train_dataset=samples).train()
    return model.state_dict()


@pytest.mark.parametrize("make", [decoder, with_lora])
def test_trainer(make, tmp_path):
    model = make()
    untrained, expected = (
        copy.deepcopy(model.state_dict()),
        run_trainer(copy.deepcopy(model), tmp_path),
    )
    model.compile(backend="spotweld")
    with record_graphs() as graphs:
        torch.testing.assert_close(run_trainer(model, tmp_path), expected)
    assert len(graphs) >= 2
    assert any(not expected[name].equal(tensor) for name, tensor in untrained.items())


def test_accelerate():
    accelerator, eager = importlib.import_module("accelerate").Accelerator(cpu=True), decoder()
    model, tokens = copy.deepcopy(eager), torch.randint(50, (2, 12))
    model.compile(backend="spotweld")
    with record_graphs() as graphs:
        accelerator.backward(accelerator.prepare(model)(tokens, labels=tokens).loss)
    eager(tokens, labels=tokens).loss.backward()
    torch.testing.assert_close(
        *([parameter.grad for parameter in module.parameters()] for module in (model, eager))
    )
    # The logits feed the loss, so there are two segments, each with a forward and a backward graph.
    assert len(graphs) == 4


def test_sentence_transformers(tmp_path):
    words = "[PAD] [UNK] [CLS] [SEP] [MASK] a weld holds two sheets of steel".split()  # noqa: SIM905
    transformers.BertTokenizer({word: n for n, word in enumerate(words)}).save_pretrained(tmp_path)
    config = transformers.BertConfig(**SIZES, num_attention_heads=2)
    transformers.BertModel(config).save_pretrained(tmp_path)
    model = importlib.import_module("sentence_transformers").SentenceTransformer(
        str(tmp_path), device="cpu", local_files_only=True
    )
    batches = [["a weld holds", "two sheets of steel"], ["steel", "a weld", "holds two sheets"]]
    expected = [model.encode(batch) for batch in batches]
    model[0].compile(backend="spotweld", dynamic=True)
    with record_graphs() as graphs:
        torch.testing.assert_close([model.encode(batch) for batch in batches], expected)
    assert graphs


def test_an_encoder_decoder_generates_with_no_further_compile():
    sizes = {"vocab_size": 50, "d_model": 24, "d_kv": 6, "d_ff": 32, "num_heads": 3}
    config = transformers.T5Config(**sizes, num_layers=1, decoder_start_token_id=0)
    model = transformers.T5ForConditionalGeneration(config).eval()
    shapes = [(1, 3), (3, 3), (2, 9), (1, 40), (5, 2), (4, 17)]
    prompts = [(torch.randint(2, 50, shape), torch.arange(shape[1]) < 8) for shape in shapes]

    def generate_logits():
        settings = {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
        return [
            model.generate(tokens, attention_mask=mask.expand_as(tokens).long(), **settings).logits
            for tokens, mask in prompts
        ]

    expected = generate_logits()
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/generate_text.py"))
    with record_graphs() as graphs:
        example["compile_for_generation"](model)
        with torch.compiler.set_stance("fail_on_recompile"):
            torch.testing.assert_close(generate_logits(), expected)
    assert len(graphs) == 2


def quantize_model(model, bits):
    quantization = importlib.import_module("torchao.quantization")
    groups = quantization.PerGroup(32)
    int4_config = quantization.IntxWeightOnlyConfig(weight_dtype=torch.int4, granularity=groups)
    # By default it changes global settings, which would reach later tests.
    int8_config = quantization.Int8WeightOnlyConfig(set_inductor_config=False)
    quantization.quantize_(model, int8_config if bits == 8 else int4_config)
    return model


@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize("bits", [8, 4])
def test_torchao_weights_are_expanded_only_in_registers(bits, rows):
    layers = torch.nn.Linear(128, 256), torch.nn.GELU(), torch.nn.Linear(256, 64)
    model, x = quantize_model(torch.nn.Sequential(*layers), bits), torch.randn(rows, 128)
    compiled = torch.compile(model, backend="spotweld", fullgraph=True)
    with torch.no_grad():
        torch.testing.assert_close(compiled(x), model(x))
        with torch.profiler.profile() as profile:
            compiled(x)
    names = [event.name for event in profile.events() if "::" in event.name]
    kernels = [name for name in names if name.startswith("spotweld::")]
    assert kernels and all("mm" in name for name in kernels) and "aten::mm" not in names
