"""The environments that come with Agent-R. They depend on the contract, and nothing in it depends on them."""
