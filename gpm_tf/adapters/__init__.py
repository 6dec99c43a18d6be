"""A layer seen as matrices and the inputs that multiply them."""

from gpm_tf.adapters import containers, convolution, dense, embedding, recurrent
from gpm_tf.adapters.base import Adapter, Call, Part, Site, Unprojectable, register_adapter

for _family in (containers, convolution, dense, embedding, recurrent):
    for _layer_type, _adapter in _family.ADAPTERS.items():
        register_adapter(_layer_type, _adapter)

__all__ = ["Adapter", "Call", "Part", "Site", "Unprojectable", "register_adapter"]
