"""MAPPO from TorchRL's own parts, put together as its multi-agent tutorial does."""

import time

import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torchrl import collectors
from torchrl.data import LazyTensorStorage, ReplayBuffer, SamplerWithoutReplacement
from torchrl.envs import PettingZooWrapper, SerialEnv, VmasEnv
from torchrl.modules import MultiAgentMLP, ProbabilisticActor, TanhNormal
from torchrl.objectives import ClipPPOLoss, ValueEstimators


def train(make_game, settings, seed):
    """The seconds that it took, and a function from one agent's observations to its actions."""
    env = SerialEnv(
        settings["num_envs"], lambda: PettingZooWrapper(make_game(), categorical_actions=True)
    )
    return _train(env, "agent", settings, seed)


def train_in_vmas(scenario, settings, seed):
    """The same with continuous actions from -1 to 1."""
    env = VmasEnv(scenario, num_envs=settings["num_envs"], max_steps=100)
    return _train(env, "agents", settings, seed)


def _train(env, group, settings, seed):
    torch.manual_seed(seed)
    env.set_seed(seed)
    agents, inputs = env.observation_spec[group, "observation"].shape[-2:]
    actions = env.full_action_spec[group, "action"]
    is_continuous = actions.dtype.is_floating_point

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
        return TensorDictModule(mlp, in_keys=[(group, "observation")], out_keys=[(group, name)])

    if is_continuous:
        outputs = network(2 * actions.shape[-1], "outputs", centralised=False)
        layers = torch.nn.Sequential(outputs.module, NormalParamExtractor())
        names, distribution = [(group, "loc"), (group, "scale")], TanhNormal
        module = TensorDictModule(layers, in_keys=outputs.in_keys, out_keys=names)
    else:
        module = outputs = network(actions.n, "logits", centralised=False)
        names, distribution = [(group, "logits")], torch.distributions.Categorical
    actor = ProbabilisticActor(
        module,
        in_keys=names,
        out_keys=[(group, "action")],
        distribution_class=distribution,
        return_log_prob=True,
    )
    loss = ClipPPOLoss(
        actor,
        network(1, "state_value", centralised=True),
        clip_epsilon=settings["clip_range"],
        entropy_coeff=settings["entropy_coef"],
        normalize_advantage=settings.get("normalize_advantage", True),
        normalize_advantage_exclude_dims=(-2,),
    )
    keys = "reward", "action", "done", "terminated"
    loss.set_keys(value=(group, "state_value"), **{key: (group, key) for key in keys})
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
        after = rollout["next"]
        for flag in ("done", "terminated"):  # which VMAS has only once for all agents
            if (group, flag) not in after.keys(True):
                after[group, flag] = after[flag][..., None].expand_as(after[group, "reward"])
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
        own = outputs.module(torch.from_numpy(obs)[:, None].expand(-1, agents, -1))[:, 0]
        return own.chunk(2, -1)[0].tanh() if is_continuous else own.argmax(-1)

    return seconds, act
