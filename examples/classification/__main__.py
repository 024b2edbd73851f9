"""The command line: ``python -m examples.classification fit --config examples/classification/config.yaml``."""

from lightning.pytorch.cli import ArgsType, LightningCLI

from examples.classification.data import ClipData
from examples.classification.model import AudioClassifier


def main(args: ArgsType = None) -> LightningCLI:
    return LightningCLI(AudioClassifier, ClipData, args=args)


if __name__ == "__main__":
    main()
