"""The command line: ``python -m examples.detection fit --config examples/detection/config.yaml``."""

from lightning.pytorch.cli import ArgsType, LightningArgumentParser, LightningCLI

from examples.detection.data import VOCDataModule
from examples.detection.model import Detector


class DetectionCLI(LightningCLI):
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.link_arguments("seed_everything", "data.seed")
        parser.link_arguments("data.num_classes", "model.num_classes", apply_on="instantiate")


def main(args: ArgsType = None) -> LightningCLI:
    return DetectionCLI(Detector, VOCDataModule, args=args, seed_everything_default=0)


if __name__ == "__main__":
    main()
