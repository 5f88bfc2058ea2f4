"""What talks to the Kubernetes API. Imported only where it is used."""
