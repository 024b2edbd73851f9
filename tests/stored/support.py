"""Reading what a release has stored, and comparing it with what is loaded now."""

from pkgutil import resolve_name

import torch
import yaml


class WithTensors(yaml.FullLoader):
    """A snapshot's file is frozen as text, with a tag on each tensor."""


def _tensor(loader, node):
    fields = loader.construct_mapping(node, True)
    tensor = torch.tensor(fields["values"])
    return tensor.view(fields.get("shape", tensor.shape))  # an empty shard's values do not tell


WithTensors.add_constructor("!tensor", _tensor)


def read(path):
    return yaml.load(path.read_text(), WithTensors)


def assert_holds(actual, stored, path="state"):
    """A later release may add keys."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_holds(actual[key], value, f"{path}[{key!r}]")
    elif path.endswith("['class_path']"):  # which of a class's names is printed depends on jsonargparse's release
        assert resolve_name(actual) is resolve_name(stored), path
    else:
        assert actual == stored, path
