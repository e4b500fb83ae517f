"""Settings for every user's kernels. Copy this file to /opt/safe-torch/etc/jupyter/."""

import os

c = get_config()  # noqa: F821

# The Hub passes Spawner.mem_limit on as MEM_LIMIT, and local spawners do not enforce it. This stops a cell that takes
# one kernel past it. Leave it out where a container enforces the limit: the kernel finds that one by itself.
c.SafeTorch.memory_limit = os.environ.get("MEM_LIMIT", "0")

# Save the variables of an idle kernel, so that they outlive a culled server. Keep it well below the culler's timeout.
# c.SafeTorch.autosave_seconds = 600
# c.SafeTorch.autosave_disk = "2G"
