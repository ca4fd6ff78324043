import pytest

from tests.media.processor_checks import check_samples, check_shapes
from tests.prepare.tokenize.processors import FAMILIES, WITHOUT_TORCHVISION

pytest.importorskip("torchvision")
each_family = pytest.mark.parametrize("family", [name for name in FAMILIES if name not in WITHOUT_TORCHVISION])


@each_family
def test_samples_are_the_processors_own_wherever_the_model_has_gone(tmp_path, family):
    check_samples(family, tmp_path)


@each_family
def test_shapes_are_planned_from_the_processors_count(family):
    check_shapes(family)
