"""What the scaler changes on worker pods."""
