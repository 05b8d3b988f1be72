"""Job execution.

- `executors`: one function over many jobs, in this process, in local processes or on a cluster.
"""
