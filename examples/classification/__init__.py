"""Audio classification on clips of varying length, with a memory leak to turn on.

With ``--model.leak=true``, each batch's feature maps are kept for good. They are as long as the batch's longest clip,
so memory use is noisy with or without the leak. On generated clips, add ``--trainer.max_epochs=12`` to see it reported.
For more than ten labels, set ``--model.classes``.
"""
