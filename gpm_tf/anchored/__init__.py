"""Rehearsal: each task's record, stand-ins for its inputs, and the loss that holds its answers.

A *stand-in* is an input that is made from stored moments, and takes the place of an old example.
"""
