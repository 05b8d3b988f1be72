"""The `context` parameter of users' functions, in objective terms and function models."""

import functools

import numpy as np
import pytest
import torch

import mbrl
from mbrl.models import FunctionModel, RecurrentModel
from mbrl.runtime.user_function import UserFunction

CPU = torch.device("cpu")
GAINS = torch.tensor([1.0, 10.0])
OFFSETS = torch.tensor([[1.0, 2.0], [3.0, 4.0]])
CONTEXT = mbrl.Context(torch.zeros(2), torch.zeros(2, 1), values={"gain": GAINS, "offset": OFFSETS})
# H = 3, P = 2, E = 2 and N = 2.
TRAJECTORY = mbrl.Trajectory(torch.ones(4, 2, 2, 2, 1), torch.zeros(3, 1, 2, 2, 1))


def compute_reward(state, action, next_state, context):
    return context["gain"] * next_state[:, 0] + context["offset"][:, 1]


def compute_value(state, *, context):
    return context["gain"] * state[:, 0]


class RewardModule(torch.nn.Module):
    def forward(self, state, action, next_state, context):
        return compute_reward(state, action, next_state, context)


def score_environments(objective, context=CONTEXT):
    value, violation = objective.bound(None, CPU)(TRAJECTORY, context)
    scores = value if violation is None else violation
    assert scores[:, 0].equal(scores[:, 1])
    return scores[:, 0].tolist()


@pytest.mark.parametrize(
    ("objective", "expected"),
    [
        (mbrl.Reward(compute_reward), [9, 42]),
        (mbrl.Reward(compute_reward, numpy=True), [9, 42]),
        (mbrl.Reward(RewardModule()), [9, 42]),
        (mbrl.Reward(functools.partial(compute_reward)).discounted(0), [3, 14]),
        (mbrl.Constraint(compute_reward), [9, 42]),
        (mbrl.Terminal(compute_value), [1, 10]),
        (mbrl.Value(compute_value), [1, 10]),
        (
            mbrl.Reward(lambda x, u, y: y[:, 0]).until(lambda x, context: context["gain"] > 5),
            [3, 1],
        ),
    ],
)
def test_terms_align_the_context_with_their_rows(objective, expected):
    assert objective.reads_context
    assert score_environments(objective) == expected


def test_context_holds_the_goal():
    objective = mbrl.Terminal(lambda state, context: context["goal"][:, 0])
    assert score_environments(objective, CONTEXT._replace(goal=OFFSETS)) == [1, 3]
    with pytest.raises(mbrl.InputError, match=r"act\(\.\.\., goal="):
        score_environments(objective)


def test_nested_context_is_aligned_and_reports_missing_keys():
    objective = mbrl.Terminal(lambda state, context: context["arm"]["gain"])
    nested = CONTEXT._replace(values={"arm": CONTEXT.values})
    assert score_environments(objective, nested) == [1, 10]
    compiled = torch.compile(objective, backend="eager", fullgraph=True)
    assert compiled(TRAJECTORY, nested).value[:, 0].tolist() == [1, 10]
    with pytest.raises(mbrl.InputError, match=r"context\['arm'\]\['gain'\].*\['mass'\]"):
        score_environments(objective, CONTEXT._replace(values={"arm": {"mass": GAINS}}))


def test_default_context_is_used_only_without_values():
    objective = mbrl.Terminal(lambda state, context={"gain": 5}: context["gain"] * state[:, 0])
    assert score_environments(objective, CONTEXT._replace(values={})) == [5, 5]
    assert score_environments(objective) == [1, 10]


@pytest.mark.parametrize("inference_mode", [False, True])
@pytest.mark.parametrize("numpy", [False, True])
@pytest.mark.parametrize("values", [{}, {"gian": GAINS}])
def test_missing_context_key_names_the_key_and_the_function(values, numpy, inference_mode):
    message = r"context\['gain'\] .* `compute_value`.* act\(\.\.\., context="
    with torch.inference_mode(inference_mode), pytest.raises(mbrl.InputError, match=message):
        score_environments(
            mbrl.Terminal(compute_value, numpy=numpy), CONTEXT._replace(values=values)
        )


def test_other_key_errors_propagate_and_context_get_works():
    with pytest.raises(KeyError, match="other"):
        score_environments(mbrl.Terminal(lambda state, context: {}["other"]))
    objective = mbrl.Terminal(lambda state, context: state[:, 0] * context.get("other", 7))
    assert score_environments(objective) == [7, 7]


def test_numpy_function_receives_float64_and_integer_arrays():
    def check_types(state, context):
        assert (context["gain"].dtype, context["index"].dtype) == (np.float64, np.int64)
        return state

    context = {"gain": GAINS, "index": torch.arange(2)}
    UserFunction("function", check_types, numpy=True).call_unchecked(GAINS, context=context)


def test_mutating_the_context_raises():
    function = UserFunction("function", lambda state, context: context["gain"].mul_(2))
    with pytest.raises(mbrl.InputError, match="changed in place"):
        function((2,), GAINS, context={"gain": GAINS.clone()})


def test_goal_rejects_an_embedding_that_requires_a_context():
    with pytest.raises(mbrl.InputError, match="passes no context"):
        mbrl.Goal(lambda state, context: state)


def step_with_gain(state, action, context):
    return state + context["gain"][:, None] * action


def step_recurrent_with_gain(state, action, hidden, context):
    return step_with_gain(state, action, context), hidden + context["gain"][:, None]


def predict_trajectory(model, values):
    state = model.apply_context(model.start(torch.zeros(2, 1)), values)
    return model.rollout(state, torch.ones(3, 2, 4, 1), None)


@pytest.mark.parametrize(
    ("model", "expected_features"),
    [
        (FunctionModel(step_with_gain), [[3], [30]]),
        (FunctionModel(step_with_gain, numpy=True, particles=2), [[3], [30]]),
        (RecurrentModel(step_recurrent_with_gain, torch.ones(1)), [[3, 4], [30, 31]]),
    ],
)
def test_function_models_read_the_context_and_keep_it_out_of_features(model, expected_features):
    trajectory = predict_trajectory(model, CONTEXT.values)
    assert trajectory.observations[-1, 0, :, :, 0].tolist() == [[3] * 4, [30] * 4]
    assert trajectory.features[0, :, 0].tolist() == expected_features
    with pytest.raises(mbrl.InputError, match=r"context\['gain'\]"):
        predict_trajectory(model, {})


def test_models_without_a_context_parameter_keep_their_state():
    observation = torch.zeros(2, 1)
    assert FunctionModel(torch.add).apply_context(observation, CONTEXT.values) is observation
    # The third parameter of a recurrent step is its hidden state, whatever its name.
    model = RecurrentModel(lambda x, u, context: (x + context, context), torch.ones(1))
    assert (predict_trajectory(model, CONTEXT.values).observations[-1] == 3).all()


def test_context_traces_as_one_graph_for_all_values():
    graphs = []

    def record_graph(graph, inputs):
        graphs.append(graph)
        return graph

    model, objective = FunctionModel(step_with_gain), mbrl.Reward(compute_reward)

    @torch.compile(backend=record_graph, fullgraph=True)
    def score_plans(context):
        return objective(predict_trajectory(model, context.values_with_goal), context).value

    for gain in (1.0, 2.0):
        values = {"gain": gain * GAINS, "offset": OFFSETS}
        scores = score_plans(CONTEXT._replace(values=values, goal=OFFSETS.clone()))
        assert scores[:, 0].tolist() == [6 * gain**2 + 6, 600 * gain**2 + 12]
    assert len(graphs) == 1
