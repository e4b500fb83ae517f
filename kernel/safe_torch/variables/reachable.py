from safe_torch.variables.memory import storage_of as storage_of
