"""Policies, exploration noises, and the loader of checkpoints."""

from rollstore.policies.base import Context, Policy
from rollstore.policies.checkpoints import load
from rollstore.policies.noise import EpsilonGreedy, GaussianNoise, OrnsteinUhlenbeckNoise

__all__ = ["Context", "EpsilonGreedy", "GaussianNoise", "OrnsteinUhlenbeckNoise", "Policy", "load"]
