"""Controller mode: `vmplan run` watches oned and drives it over XML-RPC."""
