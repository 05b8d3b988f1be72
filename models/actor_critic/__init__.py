"""Value and policy learning from rollouts in any model.

Modules:
    distributions: the policy's Gaussian and categorical action distributions.
    imagination: rollouts of a policy in a model, and the checks that they are possible.
    learner: `ActorCritic`.
    returns: lambda returns and discounted returns.
    settings: `ValueSettings`.
"""
