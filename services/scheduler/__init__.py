"""The scheduler service: a router that queues requests and places them on workers."""
