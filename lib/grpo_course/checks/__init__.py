"""What can be known before training: the machine, the contract, the reward and the signal."""
