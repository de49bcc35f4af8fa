"""The local copies, the remote store, and the policy that bounds the cost of their faults."""
