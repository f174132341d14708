"""The rules of the activation functions."""

from opwright.testing._families import Rules
from opwright.testing._sizes import Sizes


def _slope_shape(sizes: Sizes) -> None:
    dims, attrs = sizes.evaluate("dims"), sizes.all_attrs()
    channels = dims[1:2] if attrs["data_format"].startswith("NC") else dims[-1:]
    shapes = {"channel": channels, "element": [1, *dims[1:]]}
    sizes.default_shape("alpha", shapes.get(attrs["mode"], [1]))


RULES = {"prelu": Rules(default_sizes=_slope_shape)}
