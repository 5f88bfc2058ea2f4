"""The external metrics API that an HPA reads."""
