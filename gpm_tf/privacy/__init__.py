"""Keeps single examples out of what is recorded.

A second moment XᵀX gives an example back wherever that example is alone. If only one has column j,
then row j of XᵀX is a multiple of it. One that is unlike the others, or is there many times, is an
eigenvector. And the moment of fewer examples than columns spans exactly those examples. So
`copies` counts each example once, `outliers` holds back those that stand alone, and `columns`
takes out of the finished sum what only a few examples have put in.
"""

# What fewer distinct examples than this have is not kept.
MIN_HOLDERS = 5
# No mean is kept of a group of fewer distinct examples than this.
MIN_EXAMPLES = 40
