"""Rehearsal at a classifier's head, for inputs that Gaussians describe badly.

Photographs and sentences are far from Gaussian, but the *features* that enter the head are close to
it. So a task keeps draws from a Gaussian of each class's features, and no stand-in for an input.

- `choosing` measures whether a task needs this, and `recorder` makes its record.
- `holding` gives a step its extra loss, which keeps the features near the anchor's.
- `rows` draws features, and moves old ones along with whatever drift is left.
- `refitting` fits the head to the rows of all classes, old and new.

Published methods of this family are SLCA++, LDC, DPCR and EFC++.
"""
