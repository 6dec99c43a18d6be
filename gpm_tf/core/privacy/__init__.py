"""Keeps single examples out of what is recorded.

A second moment XᵀX gives an example back wherever that example is alone. If only one has column j,
then row j of XᵀX is a multiple of it. One that is unlike the others, or is there many times, is an
eigenvector. And the moment of fewer examples than columns spans exactly those examples. So `copies`
counts each example once, `screening` holds back those that stand alone, and `concealing` takes out
of the finished sum what only a few examples have put in. Texts, series and images send many rows
through a layer, so `tokens` and `positions` judge them before the model runs.
"""
