"""Latent world models.

- `settings`: `LatentSettings`, the hyperparameters that all of them share.
- `base`: `LatentModel` and the hooks of its subclasses.
- `encoders`: preprocessing, encoders and decoders for vectors, images and dicts of both.
- `rssm`: `RSSM`, the recurrent state-space model.
- `value_latent`: `ValueLatent`, a value-equivalent model without a decoder.
- `slow_features`: slow feature analysis, which gives the goal embedding.
"""
