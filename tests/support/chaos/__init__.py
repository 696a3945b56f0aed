"""Session lifecycles under faults, on simulated time. `scripts/chaos` runs them.

Real: the hub with its ledger, supervisors, links and checkpoint stores, the providers' adapters, the simulators' APIs
and books, and the guard's rules. Stand-ins: time, the sockets, and a box's processes and files.
"""
