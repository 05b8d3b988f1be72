"""Code that users pass in.

- `importing`: objects that are named as `FILE.py:NAME`, and the location of errors in them.
- `serialization`: pickling by value, for workers and for isolated copies.
- `definitions`: the source of a user's function, and the values that it names.
- `data_files`: the files that code reads.
- `probing`: the outputs of functions, models, objectives and planners on seeded inputs.
- `hashing`: the identity of code, for resuming runs and for caching trials.
"""
