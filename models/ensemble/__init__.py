"""The probabilistic ensemble of PETS.

Modules:
    cpu_rollout: the network with its weights packed for inference.
    delay_estimation: the actuator delay of logged episodes.
    features: input features and target normalization.
    manual_backward: the explicit gradient of the training loss.
    model: `Ensemble`.
    propagation: trajectory sampling with TS-1, TS-inf or the mean.
    training: training data, bootstrap batches, updates and errors.
    triton_kernel: the GPU kernel of a rollout.
    triton_rollout: the weight layout and the launch of that kernel.
"""
