"""Load a model and its adapter, through one of the back ends."""
