"""The gradient of an ensemble's loss, computed explicitly to avoid the overhead of autograd."""

import torch
from torch import Tensor
from torch.nn.functional import silu
from torch.nn.utils import parameters_to_vector

from mbrl.models.common.losses import MAX_STD, compute_std
from mbrl.models.common.mlp import EnsembleMLP


class LossGradient:
    """The gradient of `compute_beta_nll` plus the cross-entropy of the terminations.

    Args:
        network: a network with the shapes and the device of the parameters.
        dtype: the dtype of the matrix products.
        has_terminations: whether the loss includes the cross-entropy.
        has_missing_targets: whether some targets are NaN, which the loss then leaves out.
    """

    def __init__(
        self,
        network: EnsembleMLP,
        dtype: torch.dtype,
        *,
        has_terminations: bool,
        has_missing_targets: bool = False,
    ) -> None:
        self.has_terminations, layer_count = has_terminations, len(network.weights)
        self.has_missing_targets = has_missing_targets
        self._parameters = parameters_to_vector(network.parameters()).detach().to(dtype)
        self._gradient = torch.empty_like(self._parameters)

        def split_layers(flat: Tensor) -> list[tuple[Tensor, Tensor]]:
            views = split_parameters(flat, network)
            return [*zip(views[:layer_count], views[layer_count:], strict=True)]

        self._layers = split_layers(self._parameters)
        self._layer_gradients = split_layers(self._gradient)

    def __call__(self, parameters: Tensor, inputs: Tensor, targets: Tensor) -> Tensor:
        """Compute the gradient on one batch for each member.

        Args:
            parameters: all N parameter values [N], flattened.
            inputs: [M, I, B], in the dtype of the products.
            targets: [M, S + 2, B]: the normalized state changes and reward, and the termination.

        Returns:
            The gradient [N] in float32, which the next call may overwrite.
        """
        self._parameters.copy_(parameters)
        layer_inputs = [inputs]
        preactivations: list[Tensor] = []
        for index, (weight, bias) in enumerate(self._layers):
            if index:
                layer_inputs.append(silu(preactivations[-1]))
            preactivations.append(weight.bmm(layer_inputs[-1]).add_(bias))
        outputs = preactivations.pop().float()
        gradient = self._compute_output_gradient(outputs, targets).to(inputs.dtype)
        layers = zip(self._layers[::-1], self._layer_gradients[::-1], strict=True)
        for (weight, _), (weight_gradient, bias_gradient) in layers:
            torch.bmm(gradient, layer_inputs.pop().mT, out=weight_gradient)
            torch.sum(gradient, 2, keepdim=True, out=bias_gradient)
            if preactivations:
                gradient = weight.mT.bmm(gradient)
                torch.ops.aten.silu_backward.grad_input(
                    gradient, preactivations.pop(), grad_input=gradient
                )
        return self._gradient.float()

    def _compute_output_gradient(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Overwrite `outputs` with the gradient of the loss with respect to them."""
        member_count, target_dim, row_count = len(targets), targets.shape[1] - 1, targets.shape[2]
        mean, raw_std, logit = outputs.split_with_sizes([target_dim, target_dim, 1], dim=1)
        target, terminated = targets.split_with_sizes([target_dim, 1], dim=1)
        scaled_residuals = mean.sub_(target).div_(compute_std(raw_std))
        derivative = _compute_std_derivative(raw_std)
        torch.addcmul(derivative, derivative, scaled_residuals.square(), value=-1, out=raw_std)
        if self.has_missing_targets:
            is_missing = target.isnan()
            mean.masked_fill_(is_missing, 0.0)
            raw_std.masked_fill_(is_missing, 0.0)
        if self.has_terminations:
            logit.sigmoid_().sub_(terminated).mul_(target_dim)
        else:
            logit.zero_()
        return outputs.div_(member_count * target_dim * row_count)


def split_parameters(flat: Tensor, network: EnsembleMLP) -> list[Tensor]:
    """Split `flat` [N] into views shaped like the weights of `network`, and then its biases."""
    parameters = [*network.parameters()]
    parts = flat.split([parameter.numel() for parameter in parameters])
    return [part.view_as(parameter) for part, parameter in zip(parts, parameters, strict=True)]


def _compute_std_derivative(raw_std: Tensor) -> Tensor:
    """Compute the derivative of `compute_std`."""
    sigmoid = raw_std.sigmoid()
    return sigmoid.addcmul_(sigmoid, sigmoid, value=-1).mul_(MAX_STD)
