"""How bytes get from rank to rank. `base` is the interface; `select` picks and opens one."""
