"""Grapheme-to-phoneme conversion: a convolutional sequence-to-sequence model with a Noam schedule.

With ``--model.model_size=-1`` the learning rate is complex, as ``(-1) ** -0.5`` is in Python. ``test`` with
``--ckpt_path`` gives the scores. In the phoneme error rate stress counts, and each variant of a word is scored on its
own.
"""
