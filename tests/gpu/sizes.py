"""How large the models and batches are. Both the cases and their scripts read this."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Conv:
    """A ResNet. The defaults are those of ResNet-50."""

    batch: int
    blocks: tuple[int, ...] = (3, 4, 6, 3)
    width: int = 64
    side: int = 224
    classes: int = 1000


@dataclass(frozen=True)
class Transformer:
    """A language model. The defaults are those of GPT-2, with its vocabulary padded."""

    batch: int
    layers: int = 12
    width: int = 768
    heads: int = 12
    context: int = 1024
    vocabulary: int = 50304


@dataclass(frozen=True)
class Size:
    conv: Conv
    transformer: Transformer
    heavy: Transformer  # Its weights outweigh all else.
    timed_conv: Conv
    timed_transformer: Transformer
    sample_bytes: int  # less than what a sample of `conv` takes in training
    room: int | None  # for a batch that is not to fit; None for all of the device's memory
    turns: int  # that each side of a timing takes
    stretch: int  # steps in a turn


_TINY_CONV = Conv(4, blocks=(1,), width=8, side=64, classes=5)
_TINY_TRANSFORMER = Transformer(2, layers=1, width=16, heads=2, context=8, vocabulary=32)

SIZES = {
    "full": Size(
        conv=Conv(16),
        transformer=Transformer(8, layers=2, width=256, heads=4, context=256, vocabulary=8192),
        heavy=Transformer(1, layers=4, width=1024, heads=16, context=32, vocabulary=8192),
        timed_conv=Conv(128),
        timed_transformer=Transformer(8),
        sample_bytes=60 << 20,
        room=None,
        turns=8,
        stretch=25,
    ),
    "tiny": Size(
        conv=_TINY_CONV,
        transformer=_TINY_TRANSFORMER,
        heavy=Transformer(1, layers=4, width=128, heads=2, context=4, vocabulary=32),
        timed_conv=_TINY_CONV,
        timed_transformer=_TINY_TRANSFORMER,
        sample_bytes=200 << 10,
        room=64 << 20,
        turns=3,
        stretch=4,
    ),
}
