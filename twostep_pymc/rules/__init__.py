"""Models and priors, and how a rule becomes a step of a scan."""
