"""Where the training thread and the network thread meet, for every method of training.

The network thread never touches weights. It seals what the trainer has gathered, and queues what the
swarm decides. The trainer applies that queue inside its next call on the optimizer.
"""
