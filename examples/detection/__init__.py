"""Object detection: torchvision's Faster R-CNN on a Pascal VOC folder.

It trains from scratch, and downloads no weights. ``test`` with ``--ckpt_path`` gives mAP@50, by COCO's 101-point
interpolation.

Boxes with no area are dropped with a warning, unless ``--data.keep_empty_boxes=true``. To skip the batches on which
torchvision then raises, add::

    '--trainer.callbacks.rollback={class_path: NaNRollback, init_args: {skip_exceptions: [AssertionError]}}'
"""
