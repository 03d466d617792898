"""The configuration that `wtt init` proposes, from the manifests that a checkout tracks."""
