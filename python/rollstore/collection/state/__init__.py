"""A collector's state: plain values that say what the run was, and the way back from them into live objects.

`layout` is the whole and `worker` one worker's part. Both keep Python values as a `graph`, which `rebuilding` undoes.
"""
