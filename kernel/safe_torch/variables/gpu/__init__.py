"""GPU tensors. A copy of a process cannot reach the device, so their data has to be on the host before it is made."""
