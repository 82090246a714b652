"""A whole job: is there a better way to order fresh food than the shop's present rule?

It measures the present rule, tunes that rule's level, trains a policy from the tuned rule, and compares
each with the present rule on the same simulated days.
"""

from functools import partial

import gymnasium as gym
import numpy as np

import rpgrad

PROBLEM = {"gamma": rpgrad.half_life(14), "measures": ["cost", "waste", "shortage"]}
ROLLOUTS = 100


class FreshFood(gym.Env):
    """An order arrives overnight and keeps for three days. Customers take the freshest, and do not wait."""

    observation_space = gym.spaces.Box(0, 200, (3,))  # units on the shelf, freshest first
    action_space = gym.spaces.Box(0, 200, (), int)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.shelf = [20, 0, 0]
        return np.array(self.shelf, np.float32), {}

    def step(self, order):
        wanted, left = round(self.np_random.gamma(4, 5)), []
        for units in self.shelf:
            left.append(max(units - wanted, 0))
            wanted = max(wanted - units, 0)
        *kept, waste = left
        self.shelf = [int(order), *kept]
        cost = 3 * int(order) + 0.2 * sum(kept) + 2 * waste + 8 * wanted
        return np.array(self.shelf, np.float32), -cost, False, False, {"cost": cost, "waste": waste, "shortage": wanted}


def order_up_to(shelf, level):
    return max(level - shelf.sum(), 0)


def show(title, estimate):
    print(f"\n{title}: {estimate}")
    for name, measure in estimate.measures.items():
        print(f"  {name} a day, after day {measure.warm_up:.0f}: {measure.average}")


def main():
    present = partial(order_up_to, level=60)
    against_present = partial(rpgrad.compare, FreshFood, other=present, rollouts=ROLLOUTS, **PROBLEM)
    show("Value of the present rule", rpgrad.evaluate(FreshFood, present, rollouts=ROLLOUTS, **PROBLEM))

    tuned = rpgrad.tune(FreshFood, order_up_to, {"level": (60, 0, 200)}, steps=20_000, whole="level", **PROBLEM)
    show(f"Change from ordering up to {tuned.parameters['level']} instead", against_present(tuned.rule))

    run = rpgrad.train(FreshFood, start_from=tuned.rule, steps=200_000, **PROBLEM)
    show("Change from the trained policy instead", against_present(run.policy))
    print(f"\nGain of the trained policy over the tuned rule: {run.gain}")
    for shelf in np.array([[20, 0, 0], [20, 15, 0], [20, 0, 15]], np.float32):
        ours, rule = run.policy.act(shelf), tuned.rule(shelf)
        print(f"  With {shelf.astype(int)} on the shelf it orders {ours}, and the tuned rule {rule:.0f}.")


if __name__ == "__main__":
    main()
