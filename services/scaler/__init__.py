"""The scaler: tells Kubernetes how much demand there is, which worker is the cheapest to remove, and when."""
