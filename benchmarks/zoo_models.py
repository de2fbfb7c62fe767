"""The 21 models of the surgery benchmark, built from configuration. An output layer has CLASSES or WORDS neurons."""

from functools import partial

import torch
import torch.nn.functional as F
import torchvision
import transformers
from torch import nn

CLASSES, WORDS = 7, 53


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(WORDS, 32), nn.Parameter(torch.zeros(1, 12, 32))
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 48, batch_first=True), 2)
        self.out = nn.Linear(32, CLASSES)

    def forward(self, x):
        return self.out(self.encoder(self.words(x) + self.places).mean(1))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(WORDS, 16)
        self.lstm = nn.LSTM(16, 20, num_layers=2, bidirectional=True, batch_first=True)
        self.hidden, self.out = nn.Linear(40, 24), nn.Linear(24, CLASSES)

    def forward(self, x):
        return self.out(self.hidden(self.lstm(self.words(x))[0][:, -1]).relu())


class LeNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(3, 10, 5), nn.Conv2d(10, 20, 5)
        self.fc1, self.fc2 = nn.Linear(320, 50), nn.Linear(50, CLASSES)

    def forward(self, x):
        x = F.max_pool2d(self.conv2(F.max_pool2d(self.conv1(x), 2).relu()), 2).relu()
        return self.fc2(self.fc1(x.view(-1, 320)).relu())


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.gated, self.down = nn.Conv2d(3, 24, 3, padding=1), nn.Conv2d(12, 16, 3, 2, 1)
        self.norm, self.up = nn.GroupNorm(4, 16), nn.ConvTranspose2d(16, 6, 2, 2)
        self.hidden, self.out = nn.Linear(18 * 16, 20), nn.Linear(20, CLASSES)

    def forward(self, x):
        x = F.glu(self.gated(x), 1)
        x = torch.cat([x, self.up(self.norm(self.down(x)).relu())], 1)
        return self.out(self.hidden(F.avg_pool2d(x, 2).flatten(1)).relu())


def vision(name, side=32, **options):
    return partial(torchvision.models.get_model, name, num_classes=CLASSES, **options), (2, 3, side, side)


def language(kind, config, **options):
    return lambda: kind(config(vocab_size=WORDS, bos_token_id=0, eos_token_id=0, **options)), (2, 12)


SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
# A function that builds the model, and the shape of its input. Two axes mean token ids.
MODELS = {
    **{name: vision(name) for name in ("resnet18", "densenet121", "mobilenet_v2", "mobilenet_v3_small")},
    **{name: vision(name) for name in ("efficientnet_b0", "shufflenet_v2_x0_5", "squeezenet1_1")},
    "googlenet": vision("googlenet", init_weights=False),
    **{name: vision(name) for name in ("vgg11_bn", "regnet_y_400mf", "convnext_tiny")},
    "swin_t": vision("swin_t", 64),
    "vit": (lambda: torchvision.models.VisionTransformer(32, 8, 2, 4, 32, 48, num_classes=CLASSES), (2, 3, 32, 32)),
    "lraspp_mobilenet_v3_large": vision("lraspp_mobilenet_v3_large", weights_backbone=None),
    "gpt2": language(transformers.GPT2LMHeadModel, transformers.GPT2Config, n_embd=32, n_layer=2, n_head=4),
    "bert": language(transformers.BertForSequenceClassification, transformers.BertConfig, num_labels=CLASSES, **SMALL),
    "llama": language(transformers.LlamaForCausalLM, transformers.LlamaConfig, num_key_value_heads=2, **SMALL),
    "transformer_encoder": (Encoder, (2, 12)),
    "lstm": (Recurrent, (2, 12)),
    "lenet": (LeNet, (2, 3, 28, 28)),
    "mixed": (Mixed, (2, 3, 8, 8)),
}


def build(name):
    torch.manual_seed(0)
    make, shape = MODELS[name]
    model = make()
    for module in model.modules():
        if type(module).__name__ == "LlamaRMSNorm":  # it computes in float32 whatever it is given
            module.__class__ = DoubleRMSNorm
    return model, torch.randint(1, WORDS, shape) if len(shape) == 2 else torch.randn(shape, dtype=torch.float64)


class DoubleRMSNorm(nn.Module):
    def forward(self, x):
        return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.variance_epsilon))
