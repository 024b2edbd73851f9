"""Speech enhancement, where one silent crop ends an unguarded run.

Short clips are padded with zeros, so a random crop can miss the speech. Noise is scaled to the crop, and is then silent
too. The loss is finite there but its gradient is not, and the update turns the weights to NaN. The loss's own check
raises one step later, on a sound batch. A folder with no very short clips and no digital silence never sets this off,
and nor does ``--data.redraw_silent=true``.

To have silent crops strike only one of two ranks, add ``--trainer.strategy=ddp --trainer.devices=2
--data.shard_by_length=true``.

The test set shares its speakers and noise recordings with the training set. So scores compare runs with each other, and
do not predict the quality on new voices.
"""
