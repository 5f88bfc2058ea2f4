"""Which workers a request runs on."""
