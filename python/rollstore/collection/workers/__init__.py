"""A worker owns one rollout. A worker group runs several: in this process, in processes, or on Ray."""
