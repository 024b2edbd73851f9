from pathlib import Path

import pytest
import soundfile

from examples.detection.standin import write_standin
from examples.sequence.lexicon import standin_lexicon
from examples.speech.data import stand_in_speech


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """A folder of made-up data sets, laid out as the real ones are."""
    root = tmp_path_factory.mktemp("data")
    write_standin(root / "bccd" / "BCCD", 24, seed=0)
    for folder in ("fsdd", "cmudict"):
        (root / folder).mkdir()
    for index, clip in enumerate(list(stand_in_speech(8000).values())[:48]):
        soundfile.write(root / "fsdd" / f"{index % 10}_voice_{index}.wav", clip / 9, 8000)
    lines = [f"{word} {' '.join(variants[0])}\n" for word, variants in standin_lexicon(200, seed=0).items()]
    Path(root, "cmudict", "cmudict.dict").write_text("".join(lines))
    return root
