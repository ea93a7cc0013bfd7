"""The tap: records every call of torch.distributed, and serves some from shared memory.

rank       the process and its supervisor; the only module that does not need torch
lifecycle  hooks on the creation and destruction of groups; they install the rest
groups     what is known of each live group
shapes     how each collective's tensors map to a record and to buffers
calls      the hooks that see a call, and the choice of its route
pending    calls on shared memory that finish in the background
waits      the hooks that see a thread wait
"""
