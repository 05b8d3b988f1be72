"""The commands of the command line, as functions.

Subpackages, each of which imports only later ones:
    cli: argument parsing and printing.
    studies: `study`.
    training: `train`, `explore` and `fit`.
    evaluation: `evaluate`.
    diagnostics: `inspect`, and `check`, whose own module belongs to the layer of `studies`.
    collection: interaction with environments.
    config: from names and options to objects.
    reporting, parallel, user_code: output, job execution and the user's code.
"""

import lazy_loader

# Imported on first use, so that `mbrl --help` does not import torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
