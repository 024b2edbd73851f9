"""The command line: ``python -m examples.sequence fit --config examples/sequence/config.yaml``."""

from lightning.pytorch.cli import ArgsType, LightningArgumentParser, LightningCLI

from examples.sequence.data import PronunciationDataModule
from examples.sequence.model import Transcriber


class SequenceCLI(LightningCLI):
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.link_arguments("seed_everything", "data.seed")
        parser.link_arguments("data.num_letters", "model.num_letters", apply_on="instantiate")
        parser.link_arguments("data.num_phonemes", "model.num_phonemes", apply_on="instantiate")


def main(args: ArgsType = None) -> LightningCLI:
    return SequenceCLI(Transcriber, PronunciationDataModule, args=args, seed_everything_default=0)


if __name__ == "__main__":
    main()
