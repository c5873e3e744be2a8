"""What an on-policy learner does with a rollout."""
