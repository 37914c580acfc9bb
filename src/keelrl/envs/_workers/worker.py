"""The program that a worker runs: it owns some environments, and answers the pool's requests."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from keelrl import kernels, tree
from keelrl._processes import SPIN_SECONDS, Failure, become_a_worker
from keelrl.envs._base import Env
from keelrl.envs._pickling import answer_call
from keelrl.envs._source import EnvSource
from keelrl.envs._workers.memory import Exchange


def main(handle: int) -> None:
    channel, worker = become_a_worker(handle), Worker()
    kernels.leave_the_warning_to_the_parent()
    prompt = False
    with suppress(EOFError, OSError):  # the pool has gone
        while not worker.closed:
            replied = time.perf_counter()
            if prompt:  # a caller that was slow last time is not waited up for
                channel.spin_wait()
            request = channel.receive()
            prompt = time.perf_counter() - replied < SPIN_SECONDS
            try:
                if request is None:
                    reply = worker.step()
                else:
                    reply = getattr(worker, request[0])(*request[1:])
                channel.send(reply)
            except Exception as error:
                channel.send(Failure.of(error))


class Worker:
    """Each method is a request. Actions and results are checked by the pool."""

    _env: Env | None = None
    closed = False

    def build(self, source: bytes, shard: range, options: dict[str, Any]) -> Any:
        self._env = EnvSource.unpack(source).make_shard(shard, **options)
        self._keys_sent: set[str] = set()
        self._rows = slice(shard.start, shard.stop)
        env = self._env
        return (env.obs_spec, env.action_spec), env.agents, kernels.has_fallen_back()

    def attach(self, key: int | str, num_envs: int) -> None:
        assert self._env is not None
        specs = self._env.obs_spec, self._env.action_spec
        self._exchange = Exchange.over(key, *specs, num_envs, self._rows)

    def reset(self, seeds: list[int] | None, steps_taken: int) -> None:
        assert self._env is not None
        self._env._steps_taken = steps_taken
        tree.put(self._exchange.obs, ..., self._env._reset(seeds))

    def step(self) -> tuple[dict[str, Any], set[str]] | None:
        """The info, and the keys that are new in the environments' own."""
        env = self._env
        assert env is not None
        env._steps_taken = (env._steps_taken or 0) + 1
        step = env._step(self._exchange.actions)
        self._exchange.write(step)
        if not step.info:
            return None
        seen = env._key_watch.seen if env._key_watch else step.info.keys()
        new = set(seen - self._keys_sent)
        self._keys_sent |= new
        if env._key_watch and not env._key_watch.missing:
            env._key_watch = None
        return step.info, new

    def call(self, packed: bytes) -> bytes:
        assert self._env is not None
        return answer_call(self._env, packed)

    def visit(self, function: Callable[[Any, Any], Any], values: list[Any]) -> list[Any]:
        assert self._env is not None
        return self._env._visit(function, values)

    def offered_mask(self) -> str | None:
        assert self._env is not None
        return self._env._offered_mask()

    def state_dict(self) -> dict[str, Any] | None:
        assert self._env is not None
        return self._env.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> bool | str:
        assert self._env is not None
        return self._env._load(state)

    def close(self) -> None:
        self.closed = True
        if self._env is not None:
            self._env.close()
