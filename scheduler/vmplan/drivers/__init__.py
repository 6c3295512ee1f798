"""The back ends that `vmplan run` can drive."""
