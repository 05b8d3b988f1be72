"""The reader behind `Episodes.load`, in three stages.

`formats` decodes a file to named columns. `layouts`, `alignment` and `segmentation` map columns
to fields and rows to episodes. `validation` checks the transitions against the data.
`load.read_logs` runs them.
"""
