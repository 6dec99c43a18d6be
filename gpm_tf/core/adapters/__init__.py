"""A layer seen as matrices and the inputs that multiply them."""

from gpm_tf.core.adapters import containers, convolution, dense, hub, recurrent
from gpm_tf.core.adapters.base import BY_NAME, Adapter, Call, Unprojectable, register_adapter
from gpm_tf.core.adapters.sites import Part, Site

for _family in (containers, convolution, dense, recurrent):
    for _layer_type, _adapter in _family.ADAPTERS.items():
        register_adapter(_layer_type, _adapter)
BY_NAME.update(hub.ADAPTERS)

__all__ = ["Adapter", "Call", "Part", "Site", "Unprojectable", "register_adapter"]
