"""Evolve a controller for Gymnasium's CartPole, and export it. It needs `pip install gymnasium`."""

import gymnasium

import lowlands as ll

ENVIRONMENT = gymnasium.make("CartPole-v1")


def cartpole(policy, rng):
    """Return the negated reward of one episode, which is -500 at best."""
    observation, _ = ENVIRONMENT.reset(seed=int(rng.integers(2**31)))
    total_reward = 0.0
    is_done = False
    while not is_done:
        action = int(policy(observation).argmax())
        observation, reward, terminated, truncated, _ = ENVIRONMENT.step(action)
        total_reward += reward
        is_done = terminated or truncated
    return -total_reward


if __name__ == "__main__":
    inputs = ["position", "speed", "angle", "rate"]
    problem = ll.PolicyProblem(cartpole, inputs, ["left", "right"], call_seconds=0.005)
    results = ll.run(problem, evaluations=3000, target_loss=-475)
    best = results.best
    print(f"Reward: {-best.loss:.1f} +- {best.error:.1f}, in {best.calls} independent episodes")
    results.model().to_numpy("cartpole_policy.py", overwrite=True)
