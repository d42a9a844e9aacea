"""`recsys bench sync`: the touched-rows sync beside a dense all-reduce."""
