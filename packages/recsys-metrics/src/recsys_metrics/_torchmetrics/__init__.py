"""All that this package reads or writes of torchmetrics' private parts."""
