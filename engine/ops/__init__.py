"""A transformer's operations at every precision: linears, LoRAs, norms and the residual stream."""
