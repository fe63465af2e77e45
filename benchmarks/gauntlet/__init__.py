"""One workload through the same faults on Onward and on its peers."""
