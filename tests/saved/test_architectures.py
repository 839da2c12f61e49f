"""Architectures of transformers, with small random weights, saved with dynamic sizes.

By default one of each family runs. SPOTWELD_ARCHITECTURES=all runs every one.
"""

import os

import pytest
import torch
import transformers
from agreement import assert_meets_criterion
from saving import save_and_load

TEXT = {"vocab_size": 99, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
TEXT |= {"num_attention_heads": 4, "pad_token_id": 0, "use_cache": False}
GROUPED = TEXT | {"num_key_value_heads": 2, "head_dim": 8}
SEQ2SEQ = {"d_model": 32, "use_cache": False, "vocab_size": 99, "pad_token_id": 0}
for side in ("encoder", "decoder"):
    SEQ2SEQ |= {f"{side}_layers": 1, f"{side}_attention_heads": 4, f"{side}_ffn_dim": 48}
T5 = {"vocab_size": 99, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "use_cache": False}
VISION = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
VISION |= {"num_attention_heads": 4, "image_size": 32, "patch_size": 8}
STAGES = {"hidden_sizes": [32, 48], "depths": [1, 1]}
SPEECH = TEXT | {"conv_dim": [16, 16], "conv_kernel": [10, 3], "conv_stride": [5, 2]}
SPEECH |= {"num_conv_pos_embeddings": 16, "num_conv_pos_embedding_groups": 4}


def make_text_inputs(batch, length):
    mask = torch.arange(length) < torch.linspace(length, length // 2 + 1, batch)[:, None]
    return {"input_ids": torch.randint(3, 99, (batch, length)), "attention_mask": mask.long()}


def make_translation_inputs(batch, length):
    return make_text_inputs(batch, length) | {
        "decoder_input_ids": torch.randint(3, 99, (batch, length + 2))
    }


def make_image_inputs(batch, _):
    return {"pixel_values": torch.randn(batch, 3, 32, 32)}


def make_audio_inputs(batch, length):
    return {"input_values": torch.randn(batch, 100 + 40 * length)}


def make_spectrogram_inputs(batch, length):
    ids = torch.randint(3, 99, (batch, length))
    return {"input_features": torch.randn(batch, 80, 60), "decoder_input_ids": ids}


ARCHITECTURES = {
    "bert": (make_text_inputs, TEXT),
    "roberta": (make_text_inputs, TEXT),
    "distilbert": (make_text_inputs, {"vocab_size": 99, "dim": 32, "n_layers": 2, "n_heads": 4}),
    "albert": (make_text_inputs, TEXT),
    "electra": (make_text_inputs, TEXT),
    "mpnet": (make_text_inputs, TEXT),
    "deberta-v2": (
        make_text_inputs,
        TEXT | {"relative_attention": True, "pos_att_type": ["c2p", "p2c"]},
    ),
    "modernbert": (make_text_inputs, TEXT),
    "llama": (make_text_inputs, GROUPED),
    "gpt2": (make_text_inputs, TEXT),
    "gpt_neox": (make_text_inputs, TEXT),
    "opt": (make_text_inputs, TEXT | {"ffn_dim": 48, "word_embed_proj_dim": 32}),
    "bloom": (make_text_inputs, TEXT),
    "mistral": (make_text_inputs, GROUPED | {"sliding_window": 4}),
    "qwen3": (make_text_inputs, GROUPED),
    "gemma2": (make_text_inputs, GROUPED),
    "phi": (make_text_inputs, TEXT),
    "mixtral": (make_text_inputs, GROUPED | {"num_local_experts": 4}),
    "gpt_oss": (make_text_inputs, GROUPED | {"num_local_experts": 8}),
    "t5": (make_translation_inputs, T5),
    "bart": (make_translation_inputs, SEQ2SEQ),
    "marian": (make_translation_inputs, SEQ2SEQ),
    "vit": (make_image_inputs, VISION),
    "dinov2": (make_image_inputs, VISION | {"image_size": 48}),
    "clip_vision_model": (make_image_inputs, VISION),
    "swin": (
        make_image_inputs,
        {"embed_dim": 16, "depths": [2, 1], "num_heads": [2, 2], "window_size": 4},
    ),
    "resnet": (make_image_inputs, STAGES),
    "convnext": (make_image_inputs, STAGES | {"num_stages": 2}),
    "mobilenet_v2": (make_image_inputs, {"depth_multiplier": 0.25, "initializer_range": 0.3}),
    "segformer": (
        make_image_inputs,
        STAGES | {"num_encoder_blocks": 2, "num_attention_heads": [1, 2]},
    ),
    "wav2vec2": (make_audio_inputs, SPEECH),
    "hubert": (make_audio_inputs, SPEECH),
    "whisper": (make_spectrogram_inputs, SEQ2SEQ | {"max_source_positions": 30}),
}
DEFAULT_ARCHITECTURES = ["bert", "llama", "mixtral", "t5", "resnet", "wav2vec2"]


@pytest.mark.parametrize(
    "name", ARCHITECTURES if os.environ.get("SPOTWELD_ARCHITECTURES") else DEFAULT_ARCHITECTURES
)
def test_an_architecture(name, tmp_path):
    make, settings = ARCHITECTURES[name]
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name, **settings))
    example, varying = make(3, 9), torch.export.Dim.AUTO
    dynamic = {
        key: [varying] * 2 if tensor.dim() == 2 else {0: varying} for key, tensor in example.items()
    }
    program = save_and_load(tmp_path, model.eval(), (), example, dynamic_shapes=dynamic)
    for inputs in (example, make(1, 5), make(2, 30)):
        with torch.no_grad():
            actual = program(**inputs)
            assert list(actual) == list(model(**inputs))
            assert_meets_criterion(actual, model, **inputs)
