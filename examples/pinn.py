"""A physics-informed network for a damped oscillator: Lowlands versus Adam followed by L-BFGS.

    python examples/pinn.py [SEEDS] [EVALUATIONS]

Both start from the same weights, use float64, and count a gradient as two evaluations.
"""

import sys

import numpy as np
import torch

import lowlands as ll

# u'' + 2 DAMPING u' + FREQUENCY^2 u = 0 on [0, 1], with u(0) = 1 and u'(0) = 0.
DAMPING = 2.0
FREQUENCY = 10.0
TIMES = torch.linspace(0, 1, 100, dtype=torch.float64)[:, None].requires_grad_()
# The best of six baseline settings, tuned on seeds other than those reported.
ADAM_FRACTION = 0.1  # of the evaluations
ADAM_LEARNING_RATE = 0.01
LBFGS_HISTORY_SIZE = 100
LOSS_SCALE = 1e8  # PyTorch's L-BFGS skips the update for a step whose s'y is below 1e-10


def build_network(seed: int) -> torch.nn.Module:
    """Build a tanh network with 321 weights."""
    torch.manual_seed(seed)
    nn = torch.nn
    layers = nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 1)
    return nn.Sequential(*layers).double()


def compute_physics_loss(u: torch.Tensor, _targets: None = None) -> torch.Tensor:
    """Return the squared residuals of the equation and of its initial conditions."""
    (velocity,) = torch.autograd.grad(u.sum(), TIMES, create_graph=True)
    (acceleration,) = torch.autograd.grad(velocity.sum(), TIMES, create_graph=True)
    residual = (acceleration + 2 * DAMPING * velocity) / FREQUENCY**2 + u
    return (residual**2).mean() + (u[0, 0] - 1) ** 2 + (velocity[0, 0] / FREQUENCY) ** 2


def relative_error(module: torch.nn.Module) -> float:
    """Return the relative L2 error against the exact solution, on a ten times finer grid."""
    t = torch.linspace(0, 1, 1000, dtype=torch.float64)[:, None]
    damped_frequency = (FREQUENCY**2 - DAMPING**2) ** 0.5
    exact = torch.exp(-DAMPING * t) * (
        torch.cos(damped_frequency * t)
        + DAMPING / damped_frequency * torch.sin(damped_frequency * t)
    )
    return float((module(t).detach() - exact).norm() / exact.norm())


def by_lowlands(seed: int, evaluations: int) -> torch.nn.Module:
    problem = ll.TorchProblem(build_network(seed), compute_physics_loss, TIMES, None)
    return ll.run(problem, evaluations=evaluations, seed=seed, workers=0).module()


def by_adam_and_lbfgs(seed: int, evaluations: int) -> torch.nn.Module:
    module = build_network(seed)
    gradient_count = evaluations // 2
    adam_step_count = int(ADAM_FRACTION * gradient_count)

    def closure() -> torch.Tensor:
        module.zero_grad()
        loss = LOSS_SCALE * compute_physics_loss(module(TIMES))
        loss.backward(inputs=list(module.parameters()))
        return loss

    adam = torch.optim.Adam(module.parameters(), ADAM_LEARNING_RATE)
    for _ in range(adam_step_count):
        adam.step(closure)
    torch.optim.LBFGS(
        module.parameters(),
        max_iter=gradient_count,
        max_eval=gradient_count - adam_step_count,
        tolerance_grad=0,
        tolerance_change=0,
        history_size=LBFGS_HISTORY_SIZE,
        line_search_fn="strong_wolfe",
    ).step(closure)
    return module


if __name__ == "__main__":
    seed_count = int(sys.argv[1]) if len(sys.argv) > 1 else 5
    evaluations = int(sys.argv[2]) if len(sys.argv) > 2 else 6000
    for train in (by_lowlands, by_adam_and_lbfgs):
        errors = [relative_error(train(seed, evaluations)) for seed in range(seed_count)]
        formatted_errors = " ".join(f"{error:.1e}" for error in errors)
        print(
            f"{train.__name__:18} median relative error {np.median(errors):.1e}  "
            f"({formatted_errors})"
        )
