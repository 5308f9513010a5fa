"""The machinery behind the public modules. Nothing in here is public."""
