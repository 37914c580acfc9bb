"""MAPPO from TorchRL's own parts, put together as its multi-agent tutorial does."""

import time

import torch
from tensordict.nn import TensorDictModule
from torchrl import collectors
from torchrl.data import LazyTensorStorage, ReplayBuffer, SamplerWithoutReplacement
from torchrl.envs import PettingZooWrapper, SerialEnv
from torchrl.modules import MultiAgentMLP, ProbabilisticActor
from torchrl.objectives import ClipPPOLoss, ValueEstimators

GROUP = "agent"


def train(make_game, settings, seed):
    """The seconds that it took, and a function from one agent's observations to its actions."""
    torch.manual_seed(seed)
    env = SerialEnv(
        settings["num_envs"], lambda: PettingZooWrapper(make_game(), categorical_actions=True)
    )
    env.set_seed(seed)
    agents, inputs = env.observation_spec[GROUP, "observation"].shape[-2:]

    def network(outputs, name, *, centralised):
        mlp = MultiAgentMLP(
            n_agent_inputs=inputs,
            n_agent_outputs=outputs,
            n_agents=agents,
            centralised=centralised,
            share_params=True,
            num_cells=list(settings["hidden"]),
            activation_class=torch.nn.Tanh,
        )
        return TensorDictModule(mlp, in_keys=[(GROUP, "observation")], out_keys=[(GROUP, name)])

    logits = network(env.full_action_spec[GROUP, "action"].n, "logits", centralised=False)
    actor = ProbabilisticActor(
        logits,
        in_keys=[(GROUP, "logits")],
        out_keys=[(GROUP, "action")],
        distribution_class=torch.distributions.Categorical,
        return_log_prob=True,
    )
    loss = ClipPPOLoss(
        actor,
        network(1, "state_value", centralised=True),
        clip_epsilon=settings["clip_range"],
        entropy_coeff=settings["entropy_coef"],
        normalize_advantage=True,
        normalize_advantage_exclude_dims=(-2,),
    )
    keys = "reward", "action", "done", "terminated"
    loss.set_keys(value=(GROUP, "state_value"), **{key: (GROUP, key) for key in keys})
    loss.make_value_estimator(
        ValueEstimators.GAE, gamma=settings["gamma"], lmbda=settings["gae_lambda"]
    )
    optimizer = torch.optim.Adam(loss.parameters(), settings["learning_rate"])

    # Its rows are steps of a game, with all the agents in each.
    frames = settings["num_envs"] * settings["rollout_steps"]
    rows = settings["minibatch_size"] // agents
    buffer = ReplayBuffer(
        storage=LazyTensorStorage(frames), sampler=SamplerWithoutReplacement(), batch_size=rows
    )
    collector = collectors.Collector(
        env, actor, frames_per_batch=frames, total_frames=settings["steps"]
    )
    started = time.perf_counter()
    for number, rollout in enumerate(collector):
        if settings["anneal"]:
            left = 1 - number * frames / settings["steps"]
            optimizer.param_groups[0]["lr"] = left * settings["learning_rate"]
        with torch.no_grad():
            loss.value_estimator(
                rollout,
                params=loss.critic_network_params,
                target_params=loss.target_critic_network_params,
            )
        buffer.extend(rollout.reshape(-1))
        for _ in range(settings["epochs"] * (frames // rows)):
            terms = loss(buffer.sample())
            (terms["loss_objective"] + terms["loss_critic"] + terms["loss_entropy"]).backward()
            torch.nn.utils.clip_grad_norm_(loss.parameters(), settings["max_grad_norm"])
            optimizer.step()
            optimizer.zero_grad()
        collector.update_policy_weights_()
    seconds = time.perf_counter() - started
    collector.shutdown()

    def act(obs):
        return logits.module(torch.from_numpy(obs)[:, None].expand(-1, agents, -1))[:, 0].argmax(-1)

    return seconds, act
