"""What the rest needs from torch: devices, seeds, memory, modules and gradients."""
