"""From users' files to training rows, without torch.

`sources` cuts inputs into pieces and `guess` gives each column a role. `encoder` parses the pieces
on every core into a `spool`, which `cache` may keep, and `order` deals the rows to ranks and steps.
"""
