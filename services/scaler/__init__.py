"""The scaler: tells Kubernetes how much demand there is, and which worker is the cheapest to remove."""
