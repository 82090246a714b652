"""The registry of the built-in compiled envs by id. An env's module is imported only when it is loaded."""

import importlib
from typing import NamedTuple


class BuiltinEnv(NamedTuple):
    module_name: str
    class_name: str
    description: str

    def load_class(self) -> type:
        return getattr(importlib.import_module(f"rpgrad.envs.{self.module_name}"), self.class_name)


BUILTINS = {
    f"rpgrad/{entry.class_name}": entry
    for entry in (
        BuiltinEnv("pendulum", "PaperPendulum", "The paper's pendulum, with a torque limit of 20"),
        BuiltinEnv("pendulum", "Pendulum", "Swing a pendulum up, as in Gymnasium's Pendulum-v1"),
        BuiltinEnv("cartpole", "CartPole", "Balance a pole on a cart, as in Gymnasium's CartPole-v1"),
        BuiltinEnv("acrobot", "Acrobot", "Swing two links above a line, as in Gymnasium's Acrobot-v1"),
        BuiltinEnv("lqg", "LQG", "Control a linear system with Gaussian noise at a quadratic cost"),
        BuiltinEnv("inventory", "PerishableInventory", "Order stock that expires, against random demand"),
        BuiltinEnv("queues", "AdmissionQueue", "Admit or reject the jobs that arrive at a queue"),
        BuiltinEnv("queues", "RoutingQueues", "Route each arriving job to one of several queues"),
        BuiltinEnv("replacement", "MachineReplacement", "Keep or replace a machine that wears out"),
    )
}
