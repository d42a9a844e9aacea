"""Keep replicas equal: record the rows that change, then average only those."""
