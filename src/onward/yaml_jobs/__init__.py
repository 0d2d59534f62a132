"""From a YAML file and overrides to a Trainer. Only this package composes with Hydra."""
