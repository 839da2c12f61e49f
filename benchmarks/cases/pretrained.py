"""Pretrained float32 models, downloaded by name. Each builder returns (module, inputs)."""

import torch
import transformers


class FirstResult(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model
        self.eval()

    def forward(self, *inputs):
        return self.model(*inputs)[0]


def make_text_builder(name, kind, *shape):
    inputs = torch.randint(1000, 20000, shape), torch.ones(shape, dtype=torch.int64)
    return lambda: (FirstResult(kind.from_pretrained(name)), inputs)


def make_image_builder(name):
    kind = transformers.AutoModelForImageClassification
    return lambda: (FirstResult(kind.from_pretrained(name)), (torch.randn(1, 3, 224, 224),))


def build_whisper_encoder():
    model = transformers.WhisperModel.from_pretrained("openai/whisper-tiny")
    return FirstResult(model.encoder), (torch.randn(1, 80, 3000),)


MINILM = "sentence-transformers/all-MiniLM-L6-v2"
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MODELS = {
    "minilm_query": make_text_builder(MINILM, transformers.AutoModel, 1, 12),
    "minilm_batch": make_text_builder(MINILM, transformers.AutoModel, 16, 64),
    "distilbert": make_text_builder(
        DISTILBERT, transformers.AutoModelForSequenceClassification, 1, 50
    ),
    "resnet50": make_image_builder("microsoft/resnet-50"),
    "vit": make_image_builder("google/vit-base-patch16-224"),
    "whisper_encoder": build_whisper_encoder,
}
