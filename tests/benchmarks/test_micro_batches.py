"""The table of the benchmark of split batches."""

from benchmarks import micro_batches


def test_times_are_set_against_the_fastest_size_by_hand_that_always_fits():
    columns = (*micro_batches.KEY, "accuracy", "samples", "of", "cpu_seconds", "failure")
    runs = [
        ("40", "splitting", "64", "0", "0.9", "100", "100", "12", ""),
        ("40", "by hand", "32", "0", "0.9", "100", "100", "5", ""),
        ("40", "by hand", "32", "1", "nan", "10", "100", "1", "RuntimeError at step 2"),
        ("40", "by hand", "16", "0", "0.8", "100", "100", "10", ""),
    ]
    assert micro_batches.report(dict(zip(columns, run, strict=True)) for run in runs).splitlines()[2:] == [
        "| 40 | splitting | 64 | 90.0% | 100% | 12.0 | 1.20x |",
        "| 40 | by hand | 32 | 90.0%, RuntimeError at step 2 | 100%, 10% | - | - |",
        "| 40 | by hand | 16 | 80.0% | 100% | 10.0 | 1.00x |",
    ]
