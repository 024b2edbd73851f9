"""Object detection: torchvision's Faster R-CNN on a Pascal VOC folder."""
