import numpy as np
import pytest

import jaxlora as jl
from jaxlora.value.feedback import draw_pairs
from tests.value.taste import BUFFER, everything, float64_scores, fresh, samples

torch = pytest.importorskip("torch")


def torch_member(params, member):
    layers = []
    for name in ("first", "second", "last"):
        weight = params[name]["weight"][member] if name == "first" else params[name]["kernel"][member].T
        layer = torch.nn.Linear(*weight.T.shape, dtype=torch.float64)
        layer.load_state_dict({"weight": torch.tensor(weight), "bias": torch.tensor(params[name]["bias"][member])})
        layers += [layer, torch.nn.SiLU()]
    return torch.nn.Sequential(*layers[:-1])


def test_dense_adam_matches_torch_on_the_same_pairs_over_two_ratings():
    start, features, unseen = fresh(method="dense").state, samples(BUFFER), samples(20, seed=2)
    pairs = draw_pairs([row % 5 for row in range(BUFFER)], 0, (2, 20, 3, 16), np.random.default_rng(0))
    state, losses = start, []
    for drawn in pairs:
        state, loss = jl.value.update(state, features, np.int32(BUFFER), drawn)
        losses.append(loss)

    expected_losses, expected_scores = [], []
    for member in range(3):
        network = torch_member(start.params, member)
        optimizer = torch.optim.Adam(network.parameters(), lr=2e-3)
        for rows in pairs[:, :, member].reshape(40, 16, 2):
            scores = network(torch.tensor(features[rows]).double())
            loss = -torch.nn.functional.logsigmoid(scores[:, 0] - scores[:, 1]).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            expected_losses.append(loss.item())
        with torch.no_grad():
            centred = network(torch.tensor(unseen).double()) - network(torch.tensor(features).double()).mean()
        expected_scores.append(centred[:, 0].numpy())
    np.testing.assert_allclose(losses, np.reshape(expected_losses, (3, 2, 20)).mean((0, 2)), rtol=1e-5)
    np.testing.assert_allclose(float64_scores(state.params, unseen), expected_scores, atol=1e-4)


@pytest.mark.parametrize("size", [1, 7, 33, 100, 4096])
def test_latents_pool_as_in_torch(size):
    function, latent = fresh(jl.LatentValueFunction), torch.randn(1, 1, size, generator=torch.manual_seed(0))
    function.train_on(latent, 1)
    np.testing.assert_allclose(function.buffer_c[0], torch.adaptive_avg_pool1d(latent, 32)[0, 0], atol=1e-6)


def test_torch_tensors_are_accepted():
    from_torch, from_numpy = fresh(), fresh()
    for reward, tokens in enumerate(torch.tensor(samples(3, 2)).bfloat16()):
        from_numpy.train_on(tokens.float().numpy(), reward, mask=[1, 0])
        from_torch.train_on(tokens.requires_grad_(), torch.tensor(reward), mask=torch.tensor([True, False]))
    assert everything(from_torch) == everything(from_numpy)
