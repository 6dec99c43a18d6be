"""The anchored rule's rehearsal: knowledge distillation on made-up data.

An update turns a task into a small data set of *stand-ins*: inputs that are drawn from moments of
the real ones, with the scores that the model gave them on that day. Later steps keep those scores.

`objective` states what is minimised, and has the constants that decide accuracy. `Recorder` makes a
task's record, and `Rehearsal` gives a step its extra loss.
"""
