"""From the name that a row gives an image to the place where the image lies."""

import os
from collections.abc import Sequence

from packing.core import archives, paths


def checked_root(given: str) -> str:
    """`image_root` in full: a folder, a zip archive, a folder in one, or the URL of any of these."""
    root = paths.absolute(given)
    # A web server need not show its folders.
    if not (paths.is_web(root) or archives.member(root + "/") or paths.is_dir(root)):
        raise ValueError(f"image_root is {given!r}, which is not a folder or a zip archive.")
    return root


def find_root(file: str, folder: str, is_given: bool, names: Sequence[str]) -> str:
    """`folder` or, as in Flickr8k and LLaVA, the one folder in it that has the first rows' images."""
    relative = [name for name in names if not os.path.isabs(name) and not paths.is_url(name)]  # noqa: PTH117
    in_zip = archives.member(folder + "/") if relative else None

    def has_them(root: str) -> bool:
        return any(_exists(paths.join(root, name)) for name in relative)

    if not relative or (is_given and not in_zip) or (paths.is_web(folder) and not in_zip) or has_them(folder):
        return folder
    if in_zip:
        inside = sorted({name.partition("/")[0] for name in archives.zip_of(in_zip.archive).namelist() if "/" in name})
    else:
        inside = [name for name, is_folder in paths.children(folder) if is_folder]
    inner = [root for root in (paths.join(folder, name) for name in inside) if has_them(root)]
    if len(inner) > 1:
        raise ValueError(f"{file}: its images are in both {inner[0]} and {inner[1]}; choose one with `image_root`.")
    return inner[0] if inner else folder


def _exists(path: str) -> bool:
    try:
        archives.size_of(path)
    except FileNotFoundError:
        return False
    return True
