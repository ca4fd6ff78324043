# MOVED
# ruff: noqa
from packing.media.files import checked_root, find_root
from packing.media.images import decode_image, image_shape, read_image
