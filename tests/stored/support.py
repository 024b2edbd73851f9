"""Comparing what a release has stored with what is loaded now."""

from pkgutil import resolve_name


def assert_holds(actual, stored, path="state"):
    """A later release may add keys."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_holds(actual[key], value, f"{path}[{key!r}]")
    elif path.endswith("['class_path']"):  # which of a class's names is printed depends on jsonargparse's release
        assert resolve_name(actual) is resolve_name(stored), path
    else:
        assert actual == stored, path
