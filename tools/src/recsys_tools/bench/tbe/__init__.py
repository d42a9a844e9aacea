"""`recsys bench tbe`: our embedding kernels beside FBGEMM's."""
