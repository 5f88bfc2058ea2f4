"""A worker of several processes: how a model is divided between them, and how they act as one."""
