"""What depends on the framework: state, devices and random generators."""
