"""New classes with no task identity and no old examples: a head that is solved in closed form."""

from gpm_tf.core.classes.head import IncrementalHead
from gpm_tf.core.classes.learning import learn_classes, unlearn_examples

__all__ = ["IncrementalHead", "learn_classes", "unlearn_examples"]
