"""Thousands of quadrotors in plain torch, which learn to fly to a point and hover there.

    python examples/quadrotor.py
    keelrl train ppo examples/quadrotor.py:Hover --num-envs 8192 --device cuda

Each is a rigid body with four rotors, about the size of a racing drone. It is thrown in with a
random tilt, speed and spin, up to a metre from its target on each axis. The policy sets the four
thrusts 50 times a second.
"""

import gymnasium
import numpy as np
import torch

import keelrl

DT, EPISODE_STEPS = 0.02, 250
GRAVITY, MASS, ARM = 9.81, 0.75, 0.12  # m/s², kg, and m from the centre along each body axis
INERTIA = 0.005, 0.005, 0.009  # kg m²
TWIST, DRAG = 0.02, 0.1  # a rotor's torque in N m for each N of thrust; air drag in 1/s
LOST = 3.0  # m from the target, which ends an episode

# The columns of a state. The attitude is a unit quaternion, and the spin is in the body's frame.
PLACE, VELOCITY, ATTITUDE, SPIN = slice(0, 3), slice(3, 6), slice(6, 10), slice(10, 13)
# How far a first state lies from level flight at the target, at most.
START = [1.0] * 3 + [1.0] * 3 + [0.0, 0.3, 0.3, 1.0] + [1.0] * 3


def body_axes(attitude):
    """The body's x, y and z axis in the world's frame, each `[env, 3]`."""
    w, x, y, z = attitude.unbind(1)
    axes = (
        (1 - 2 * (y * y + z * z), 2 * (x * y + w * z), 2 * (x * z - w * y)),
        (2 * (x * y - w * z), 1 - 2 * (x * x + z * z), 2 * (y * z + w * x)),
        (2 * (x * z + w * y), 2 * (y * z - w * x), 1 - 2 * (x * x + y * y)),
    )
    return [torch.stack(axis, 1) for axis in axes]


def advance(state, action):
    """One step of semi-implicit Euler. Actions of 0 hold the weight, and 1 lifts twice that."""
    front_left, rear_left, rear_right, front_right = ((action + 1) * (MASS * GRAVITY / 4)).unbind(1)
    thrust = front_left + rear_left + rear_right + front_right
    roll = ARM * (front_left + rear_left - rear_right - front_right)
    pitch = ARM * (rear_left + rear_right - front_left - front_right)
    yaw = TWIST * (front_left + rear_right - rear_left - front_right)

    (p, q, r), (ix, iy, iz) = state[:, SPIN].unbind(1), INERTIA
    p, q, r = (  # Euler's equations
        p + DT * (roll + (iy - iz) * q * r) / ix,
        q + DT * (pitch + (iz - ix) * r * p) / iy,
        r + DT * (yaw + (ix - iy) * p * q) / iz,
    )
    w, x, y, z = state[:, ATTITUDE].unbind(1)
    turning = (
        -x * p - y * q - z * r,
        w * p + y * r - z * q,
        w * q + z * p - x * r,
        w * r + x * q - y * p,
    )
    attitude = state[:, ATTITUDE] + DT / 2 * torch.stack(turning, 1)
    attitude = attitude / attitude.norm(dim=1, keepdim=True)

    acceleration = body_axes(attitude)[2] * (thrust / MASS)[:, None] - DRAG * state[:, VELOCITY]
    acceleration[:, 2] -= GRAVITY
    velocity = state[:, VELOCITY] + DT * acceleration
    place = state[:, PLACE] + DT * velocity
    return torch.cat([place, velocity, attitude, torch.stack([p, q, r], 1)], 1)


def observe(state):
    parts = state[:, PLACE], state[:, VELOCITY], *body_axes(state[:, ATTITUDE]), state[:, SPIN]
    return torch.cat(parts, 1)


class Hover(gymnasium.vector.VectorEnv):
    """It resets within the step and never reads a value, so on a GPU nothing waits."""

    single_observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (18,))
    single_action_space = gymnasium.spaces.Box(-1, 1, (4,))

    def __init__(self, num_envs=2048, device="cpu"):
        self.num_envs, self.device = num_envs, torch.device(device)
        self.metadata = {"autoreset_mode": gymnasium.vector.AutoresetMode.SAME_STEP}
        self.generator = torch.Generator(device)
        self.start = torch.tensor(START, device=device)
        self.state = torch.zeros(num_envs, len(START), device=device)
        self.age = torch.zeros(num_envs, dtype=torch.int64, device=device)

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.generator.manual_seed(seed)
        self.state.copy_(self.first_states())
        self.age.zero_()
        return observe(self.state), {}

    def first_states(self):
        state = torch.empty_like(self.state).uniform_(-1, 1, generator=self.generator) * self.start
        state[:, ATTITUDE.start] = 1
        state[:, ATTITUDE] /= state[:, ATTITUDE].norm(dim=1, keepdim=True)
        return state

    @keelrl.capture  # optional: the step becomes machine code, or one CUDA graph
    def step(self, actions):
        state = advance(self.state, actions.clamp(-1, 1))
        distance, spin = state[:, PLACE].norm(dim=1), state[:, SPIN].norm(dim=1)
        reward = 1 / (1 + 2 * distance) - 0.02 * spin.clamp(max=5)
        terminated, truncated = distance > LOST, self.age + 1 >= EPISODE_STEPS

        ended = terminated | truncated
        self.state.copy_(torch.where(ended[:, None], self.first_states(), state))
        self.age.copy_(torch.where(ended, 0, self.age + 1))
        return observe(self.state), reward, terminated, truncated, {"final_obs": observe(state)}


def fly(policy, count=1000):
    """The states of so many flights, `[step, flight, 13]`, and which of them were never lost."""
    env = Hover(count)
    obs, _ = env.reset(seed=1)
    states, is_flying = [env.state.clone()], torch.ones(count, dtype=torch.bool)
    for _ in range(EPISODE_STEPS - 1):
        with torch.no_grad():
            obs, _, terminated, _, _ = env.step(policy(obs))
        states.append(env.state.clone())
        is_flying &= ~terminated
    return torch.stack(states), is_flying


def share_hovering(states, is_flying):
    """Of the flights that stay within 10 cm of the target throughout their last second."""
    distance = states[-round(1 / DT) :, :, PLACE].norm(dim=2)
    return float((is_flying & (distance < 0.1).all(0)).float().mean())


if __name__ == "__main__":
    run = keelrl.train("ppo", Hover, progress=True)
    print(f"Hovering within 10 cm: {share_hovering(*fly(run.policy)):.1%} of 1,000 flights")
