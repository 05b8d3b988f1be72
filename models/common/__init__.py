"""The parts that learned models share.

Modules:
    filtering: the states of a model along recorded episodes.
    learned_model: the interface through which commands fit, save and restore a model.
    losses: the Gaussian likelihood and the group sparsity penalty.
    mlp: single and batched multilayer perceptrons.
    normalizer: standardization.
    optimization: the update loop, the learning-rate schedule and a checkpointed AdamW.
    precision: bfloat16 detection and autocast.
    replay_buffer: episodes as device tensors, with transition and sequence sampling.
    reward_head: reward and termination prediction.
"""
