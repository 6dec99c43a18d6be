"""Continual-learning algorithms, one per file."""

from gpm_tf.methods.agem import AGEM
from gpm_tf.methods.anchored import Anchored
from gpm_tf.methods.apd import APD
from gpm_tf.methods.base import Method
from gpm_tf.methods.covariance import Covariance
from gpm_tf.methods.den import DEN
from gpm_tf.methods.er_res import ERRes
from gpm_tf.methods.ewc import EWC
from gpm_tf.methods.finetune import Finetune
from gpm_tf.methods.gem import GEM
from gpm_tf.methods.gpm import GPM
from gpm_tf.methods.hat import HAT
from gpm_tf.methods.incremental_head import ClosedForm
from gpm_tf.methods.multitask import Multitask
from gpm_tf.methods.nearest_mean import NearestMean
from gpm_tf.methods.ogd import OGD
from gpm_tf.methods.owm import OWM
from gpm_tf.methods.pgn import PGN
from gpm_tf.methods.rcl import RCL
from gpm_tf.methods.sgp import SGP
from gpm_tf.methods.stl import STL
from gpm_tf.methods.trgp import TRGP

__all__ = [
    "AGEM",
    "APD",
    "DEN",
    "EWC",
    "GEM",
    "GPM",
    "HAT",
    "OGD",
    "OWM",
    "PGN",
    "RCL",
    "SGP",
    "STL",
    "TRGP",
    "Anchored",
    "ClosedForm",
    "Covariance",
    "ERRes",
    "Finetune",
    "Method",
    "Multitask",
    "NearestMean",
]
