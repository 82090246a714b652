"""Write an estimator, test it for bias against exact answers, and train with it."""

import rpgrad

LAW = rpgrad.HorizonLaw(power=0.75)  # P(T ≥ t) = γ^(3t/4)


class RewardToGo(rpgrad.Estimator):
    """Credits each step with the weighted rewards after it, less a baseline."""

    uses_critic = True

    def plan(self, rng, groups, gamma):
        return rpgrad.Requests.of(rng, LAW.draw(rng, groups, gamma))

    def terms(self, batch, gamma, critic):
        weights = LAW.weights(batch.times, gamma)
        return rpgrad.Terms(batch.sums_to_go(weights * batch.rewards) - weights * critic(batch.observations))


class Standardised(RewardToGo):
    """A common trick, and a biased one."""

    def terms(self, batch, gamma, critic):
        credit = super().terms(batch, gamma, critic).credit
        return rpgrad.Terms((credit - credit.mean()) / (credit.std() + 1e-8))


print(rpgrad.bias_test(RewardToGo()), rpgrad.bias_test(Standardised()), sep="\n\n")
print(rpgrad.train(rpgrad.LQG(), gamma=0.9, steps=20_000, estimator=RewardToGo()).value)
