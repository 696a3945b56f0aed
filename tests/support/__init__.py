"""Real parts for the tests and the benchmarks: a laptop, a kernel, a sandbox, an sshd and a network."""
