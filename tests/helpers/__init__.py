"""What several test files share: envs, models, sample data, and ways to start processes."""
