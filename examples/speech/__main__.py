"""The command line: ``python -m examples.speech fit --config examples/speech/config.yaml``."""

from lightning.pytorch.cli import ArgsType, LightningCLI

from examples.speech.data import SpeechData
from examples.speech.model import SpeechEnhancer


class SpeechCLI(LightningCLI):
    """Scores the final weights on the test set after ``fit``."""

    def after_fit(self) -> None:
        self.trainer.test(self.model, datamodule=self.datamodule)


def main(args: ArgsType = None) -> LightningCLI:
    return SpeechCLI(SpeechEnhancer, SpeechData, args=args)


if __name__ == "__main__":
    main()
