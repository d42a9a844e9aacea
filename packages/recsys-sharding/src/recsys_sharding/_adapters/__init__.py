"""Every use of the private parts of TorchRec, FBGEMM and torch is in this folder."""
