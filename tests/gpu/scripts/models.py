"""A ResNet and a GPT, each with its data. A model's `forward` takes a batch and gives the loss.

Every operation here has a deterministic kernel on CUDA.
"""

import torch
import torch.nn.functional as F
from torch import nn

from tests.gpu.sizes import Conv

_ZOOM = 4  # Images are enlarged on the device, so that no timing is bound by the loader.


def _convolution(inputs, outputs, kernel, stride=1):
    layer = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()
        self.branch = nn.Sequential(
            _convolution(inputs, width, 1),
            nn.ReLU(inplace=True),
            _convolution(width, width, 3, stride),
            nn.ReLU(inplace=True),
            _convolution(width, 4 * width, 1),
        )
        is_alike = stride == 1 and inputs == 4 * width
        self.shortcut = nn.Identity() if is_alike else _convolution(inputs, 4 * width, 1, stride)

    def forward(self, x):
        return F.relu(self.branch(x) + self.shortcut(x), inplace=True)


class ResNet(nn.Module):
    def __init__(self, shape, dropout):
        super().__init__()
        layers = [_convolution(3, shape.width, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
        channels = shape.width
        for stage, count in enumerate(shape.blocks):
            for block in range(count):
                stride = 2 if stage and not block else 1
                layers.append(Bottleneck(channels, shape.width << stage, stride))
                channels = 4 * shape.width << stage
        self.layers = nn.Sequential(*layers)
        self.head = nn.Sequential(nn.Dropout(dropout), nn.Linear(channels, shape.classes))

    def forward(self, batch):
        images = F.interpolate(batch[0] / 255, scale_factor=_ZOOM)
        return F.cross_entropy(self.head(self.layers(images).mean((2, 3))), batch[1])


class Block(nn.Module):
    def __init__(self, shape, dropout):
        super().__init__()
        width, self.heads, self.dropout = shape.width, shape.heads, dropout
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.GELU("tanh"),
            nn.Linear(4 * width, width),
            nn.Dropout(dropout),
        )

    def forward(self, x):
        parts = self.project(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4).unbind()
        mixed = F.scaled_dot_product_attention(*parts, dropout_p=self.dropout, is_causal=True)
        x = x + self.merge(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, shape, dropout):
        super().__init__()
        self.words = nn.Embedding(shape.vocabulary, shape.width)
        self.places = nn.Parameter(torch.zeros(shape.context, shape.width))
        blocks = (Block(shape, dropout) for _ in range(shape.layers))
        self.layers = nn.Sequential(*blocks, nn.LayerNorm(shape.width))
        nn.init.normal_(self.words.weight, std=0.02)

    def forward(self, batch):
        logits = F.linear(self.layers(self.words(batch[0]) + self.places), self.words.weight)
        return F.cross_entropy(logits.flatten(0, 1), batch[1].flatten())


class Samples(torch.utils.data.Dataset):
    """Draws each input and target as it is read, and gives its index with them."""

    def __init__(self, shape, count):
        self.shape, self.count = shape, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        shape = self.shape
        if isinstance(shape, Conv):
            side = shape.side // _ZOOM
            image = torch.randint(256, (3, side, side), dtype=torch.uint8)
            return image, index % shape.classes, index
        tokens = torch.randint(shape.vocabulary, (shape.context + 1,))
        return tokens[:-1], tokens[1:], index


def build(shape, dropout=0.1):
    return (ResNet if isinstance(shape, Conv) else GPT)(shape, dropout)
