"""Single-file implementations. The tests, the commands, asv and the gates include each module.

A module needs only `softmax(x, axis)`, and may define any of the other functions too.
"""
