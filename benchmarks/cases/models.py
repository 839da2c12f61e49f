"""Whole models from the transformers library, with random weights (no download).

Each builder returns (function, inputs). The function of a training step returns the loss, and has
the attribute `parameters`.
"""

import torch
import transformers as hf

MODELS = {}


def register_model(build):
    MODELS[build.__name__] = build
    return build


def make_step_function(function, backend=None):
    """Returns a function that computes the output of `function`, or its gradients if it trains.

    It is compiled with `backend`, or runs in eager if that is None.
    """
    parameters = getattr(function, "parameters", [])
    forward = torch.compile(function, backend=backend) if backend else function

    def step(*args):
        output = forward(*args)
        return torch.autograd.grad(output, parameters) if parameters else [output]

    return step


def make_token_inputs(batch, length):
    return (torch.randint(1000, (batch, length)),)


def build_small_llama(layers):
    config = hf.LlamaConfig(
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=layers,
        vocab_size=8000,
        num_attention_heads=9,
        num_key_value_heads=3,
        use_cache=False,
    )
    return hf.LlamaForCausalLM(config)


@register_model
def minilm():
    config = hf.BertConfig(
        hidden_size=384, intermediate_size=1536, num_hidden_layers=6, num_attention_heads=12
    )
    net = hf.BertModel(config).eval().requires_grad_(False)
    return lambda ids: net(ids).last_hidden_state, make_token_inputs(4, 64)


@register_model
def gpt2():
    net = hf.GPT2Model(hf.GPT2Config(use_cache=False)).eval().requires_grad_(False)
    return lambda ids: net(ids).last_hidden_state, make_token_inputs(1, 128)


@register_model
def llama():
    net = build_small_llama(12).eval().requires_grad_(False)
    return lambda ids: net(ids).logits, make_token_inputs(1, 64)


@register_model
def resnet18():
    config = hf.ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512])
    net = hf.ResNetModel(config).eval().requires_grad_(False)
    return lambda image: net(image).pooler_output, (torch.randn(2, 3, 224, 224),)


@register_model
def llama_train():
    net = build_small_llama(4)

    def loss(ids):
        return net(ids, labels=ids).loss

    loss.parameters = list(net.parameters())
    return loss, make_token_inputs(2, 128)
