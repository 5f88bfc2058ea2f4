"""`kvbaton plan`: runs the scheduler's and the workers' own policy on a virtual clock, to choose a layout."""
